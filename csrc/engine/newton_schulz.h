// The quintic iteration that takes a matrix X of norm at most 1 towards the nearest semi-orthogonal
// one. With R = X Xᵀ and Z = b R + c R R, a round makes X = (a + Z) X. A tall X is multiplied from
// the other side, so that R is the smaller square.
//
// The usual form does just that, in bfloat16. The Gram form (Dao AI Lab, 2026) leaves X alone for a
// stretch of rounds, and updates the squares R = (a + Z) R (a + Z) and Q = (a + Z) Q. The stretch
// ends with X = Q X. That form needs the precision of float16.
#pragma once

#include <variant>

#include "engine/matrices.h"
#include "vendor/libraries.h"

namespace fo {

class NewtonSchulz {
 public:
  // Takes the Gram form if that is stable for those rounds, and cheaper for that shape.
  NewtonSchulz(i64 rows, i64 columns, const std::vector<Round>& rounds,
               const Multiplier& multiplier);

  // X is stored in this type, and multiplied by scale(), both before run() and after.
  DType dtype() const { return is_gram_form_ ? DType::kFloat16 : DType::kBFloat16; }
  float scale() const;

  // The workspace that each matrix needs.
  i64 bytes_each() const;

  // Readies it for `count` matrices. Throws if the library cannot compute one of the products.
  void place(void* workspace, i64 count, Multiplier& multiplier);

  // Where a matrix must be before run(), and where it is after.
  void* input(i64 index) const { return input_.matrix(index); }
  void* output(i64 index) const { return output_.matrix(index); }

  void run(Multiplier& multiplier) const;

 private:
  struct DiagonalSum {
    Stack square;
    float term;
  };

  i64 side() const { return std::min(rows_, columns_); }
  i64 elements_of_each_x() const;
  void add_stretch(const Round* rounds, int length, const Stack& x, const Stack& next,
                   const Stack& square);

  i64 rows_, columns_;
  std::vector<Round> rounds_;
  std::vector<int> stretches_;  // in the usual form, each has one round
  bool is_gram_form_ = false;
  Stack input_{}, output_{};
  std::vector<std::variant<Product, DiagonalSum>> operations_;
};

}  // namespace fo
