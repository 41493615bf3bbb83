// Which matrices a tensor holds, for a program that iterates on matrices.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "core/view.h"

namespace fo {

// The coefficients a, b and c of one round of the iteration.
using Round = std::array<float, 3>;

// The options of a group that are too long for Options, and that only the host reads.
struct MatrixOptions {
  enum Reading {
    kUnsaid,   // as kFlatten, but a tensor of three dimensions is refused
    kFlatten,  // one matrix, whose rows are the first dimension
    kBatch,    // the last two dimensions are the matrices
  };

  std::vector<Round> rounds;
  Reading reading = kUnsaid;
  std::vector<i64> split_sizes;  // if there are any, each stands for that many rows, in turn
};

// One unbroken run of a tensor's memory.
struct Matrix {
  i64 begin, rows, columns;
  bool is_column_major;
};

class Matrices {
 public:
  Matrices() = default;
  Matrices(const View& dense, Formats formats, std::shared_ptr<const MatrixOptions> options);

  // Whether the shape fits the options, and a pass can take each matrix as a tensor of its own.
  bool can_be_taken_apart() const { return can_be_taken_apart_; }

  const std::vector<Round>& rounds() const { return options_->rounds; }

  template <class Visit>
  void for_each(Visit visit) const {
    for (i64 index = 0, begin = 0; index < count_; ++index) {
      const auto take = [&](i64 rows) {
        visit(Matrix{begin, rows, columns_, is_column_major_});
        begin += rows * columns_;
      };
      if (options_->split_sizes.empty()) take(rows_);
      for (const i64 rows : options_->split_sizes) take(rows);
    }
  }

 private:
  std::shared_ptr<const MatrixOptions> options_;
  i64 count_ = 0, rows_ = 0, columns_ = 0;  // before any split
  bool is_column_major_ = false, can_be_taken_apart_ = true;
};

}  // namespace fo
