// Which matrices a tensor holds, for a program that iterates on matrices.
#pragma once

#include <array>
#include <memory>
#include <optional>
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

// What a shard has of the matrices that it shares with other ranks.
struct Share {
  std::vector<i64> own_rows;      // of each part of a split, or of the only part
  i64 whole_rows, whole_columns;  // before any split
};

// One unbroken run of a tensor's memory.
struct Matrix {
  i64 begin, rows, columns;
  bool is_column_major;
  i64 index;      // in its stack, before any split
  i64 first_row;  // among all the tensor's rows
  i64 whole_rows, whole_columns;
};

class Matrices {
 public:
  // What a program asks of a tensor's matrices.
  struct Needs {
    i64 unit = 1;  // each must start on a multiple of this
    bool refuses_splits = false;
  };

  Matrices() = default;
  Matrices(const View& dense, std::shared_ptr<const MatrixOptions> options, Needs needs);

  void set_share(Share share) { share_ = std::move(share); }

  // Whether the shape fits the options, and a pass can take each matrix as a tensor of its own.
  bool can_be_taken_apart() const;

  bool is_one() const { return count_ == 1 && options_->split_sizes.size() <= 1; }
  const std::vector<Round>& rounds() const { return options_->rounds; }

  // An empty shard has its matrices too, since it must keep up the state of their rows or columns.
  template <class Visit>
  void for_each(Visit visit) const {
    const std::vector<i64>& splits = options_->split_sizes;
    const std::size_t parts = is_empty() ? 0 : std::max<std::size_t>(splits.size(), 1);
    for (i64 index = 0, row = 0; index < count_; ++index) {
      for (std::size_t part = 0; part < parts; ++part) {
        const i64 whole_rows = !splits.empty() ? splits[part] : share_ ? share_->whole_rows : rows_;
        const i64 rows = share_ ? share_->own_rows[part] : whole_rows;
        visit(Matrix{row * columns_, rows, columns_, is_column_major_, index, row, whole_rows,
                     share_ ? share_->whole_columns : columns_});
        row += rows;
      }
    }
  }

 private:
  bool is_empty() const { return size_ == 0 && !share_; }

  std::shared_ptr<const MatrixOptions> options_;
  std::optional<Share> share_;
  Needs needs_;
  i64 size_ = 0, count_ = 0, rows_ = 0, columns_ = 0;  // before any split
  bool is_column_major_ = false, is_in_runs_ = false;
};

}  // namespace fo
