// The quintic iteration that takes a matrix of norm at most 1 towards the nearest semi-orthogonal
// one: X = a X + (b G + c G G) X with G = X Xᵀ, or the same from the other side if that is the
// smaller.
#pragma once

#include <array>

#include "backend/libraries.h"

namespace fo {

class NewtonSchulz {
 public:
  struct Polynomial {
    float a, b, c;
    int rounds;
  };

  // The workspace that each matrix needs.
  static i64 bytes_for(i64 rows, i64 columns);

  NewtonSchulz(void* workspace, i64 count, i64 rows, i64 columns, Polynomial polynomial);

  // Where a matrix must be before run(), and where it is after.
  void* input(i64 index) const { return matrix(x_[0], index); }
  void* output(i64 index) const { return matrix(x_[polynomial_.rounds % 2], index); }

  // Throws if the library cannot compute a product that run() needs.
  void plan(Multiplier& multiplier) const;
  void run(Multiplier& multiplier) const;

 private:
  int rounds() const { return gram_.rows == 0 ? 0 : polynomial_.rounds; }
  std::array<Product, 3> products_of(int round) const;

  static void* matrix(const Stack& stack, i64 index) {
    return static_cast<u16*>(stack.data) + index * stack.stride;
  }

  Stack x_[2], gram_, factor_;
  Polynomial polynomial_;
};

}  // namespace fo
