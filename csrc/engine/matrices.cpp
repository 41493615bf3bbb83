#include "engine/matrices.h"

#include <numeric>

namespace fo {

Matrices::Matrices(const View& dense, Formats formats, std::shared_ptr<const MatrixOptions> options)
    : options_(std::move(options)), can_be_taken_apart_(dense.size == 0) {
  const auto& [rounds, reading, splits] = *options_;
  if (dense.size == 0 || dense.ndim < 2) return;
  if (dense.ndim == 3 && reading == MatrixOptions::kUnsaid) return;

  const int row_dim = reading == MatrixOptions::kBatch ? dense.ndim - 2 : 0;
  const bool is_flattened = row_dim < dense.ndim - 2;
  rows_ = dense.shape[row_dim];
  columns_ = is_flattened ? dense.size / rows_ : dense.shape[dense.ndim - 1];
  count_ = dense.size / (rows_ * columns_);
  if (!splits.empty() && std::accumulate(splits.begin(), splits.end(), i64{0}) != rows_) return;

  // The iteration commutes with any order of the columns, so flattened ones may lie in any.
  const auto has_strides = [&](i64 of_rows, i64 of_columns) {
    return (rows_ == 1 || dense.strides[row_dim] == of_rows) &&
           (columns_ == 1 || is_flattened || dense.strides[dense.ndim - 1] == of_columns);
  };
  is_column_major_ = !has_strides(columns_, 1);
  if (is_column_major_ && (splits.size() > 1 || !has_strides(1, rows_))) return;

  // No two matrices may share a block of 8-bit state, or the four random words that come together.
  const i64 unit = formats.has_scales() ? kScaleBlock : formats.is_random() ? 4 : 1;
  can_be_taken_apart_ = true;
  for_each([&](const Matrix& matrix) { can_be_taken_apart_ &= matrix.begin % unit == 0; });
}

}  // namespace fo
