#include "engine/matrices.h"

#include <numeric>

#include "engine/frames.h"

namespace fo {

Matrices::Matrices(const View& dense, std::shared_ptr<const MatrixOptions> options, Needs needs)
    : options_(std::move(options)), needs_(needs), size_(dense.size) {
  const auto& [rounds, reading, splits] = *options_;
  if (dense.ndim < 2 || (dense.ndim == 3 && reading == MatrixOptions::kUnsaid)) return;

  const bool is_flattened = reading != MatrixOptions::kBatch && dense.ndim > 2;
  const Axes axes = is_flattened ? Axes::first_and_rest() : Axes::last_two(dense.ndim);
  const auto lengths = lengths_of(dense.shape, dense.ndim, axes);
  count_ = lengths[0], rows_ = lengths[1], columns_ = lengths[2];

  // The iteration commutes with any order of the columns, so flattened ones may lie in any.
  const auto has_strides = [&](i64 of_rows, i64 of_columns) {
    return (rows_ == 1 || dense.strides[axes.rows] == of_rows) &&
           (columns_ == 1 || is_flattened || dense.strides[axes.columns] == of_columns);
  };
  is_column_major_ = size_ > 0 && !has_strides(columns_, 1);
  is_in_runs_ = !is_column_major_ || (splits.size() <= 1 && has_strides(1, rows_));
}

bool Matrices::can_be_taken_apart() const {
  if (is_empty()) return true;
  const std::vector<i64>& splits = options_->split_sizes;
  const i64 rows = share_ ? share_->whole_rows : rows_;
  if (!is_in_runs_ || (needs_.refuses_splits && splits.size() > 1)) return false;
  if (!splits.empty() && std::accumulate(splits.begin(), splits.end(), i64{0}) != rows)
    return false;
  bool is_aligned = true;
  if (needs_.unit > 1) {
    for_each([&](const Matrix& matrix) {
      is_aligned &= matrix.begin % needs_.unit == 0 || matrix.rows == 0;
    });
  }
  return is_aligned;
}

}  // namespace fo
