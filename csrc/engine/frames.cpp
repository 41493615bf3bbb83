#include "engine/frames.h"

#include <algorithm>
#include <initializer_list>
#include <utility>

namespace fo {

Axes Axes::largest_two(const std::int64_t* shape, int ndim) {
  int first = -1, second = -2;
  for (int dim = 0; dim < ndim; ++dim) {
    if (first < 0 || shape[dim] >= shape[first]) {
      second = std::exchange(first, dim);
    } else if (second < 0 || shape[dim] >= shape[second]) {
      second = dim;
    }
  }
  return {std::min(first, second), std::max(first, second)};
}

std::array<i64, 3> lengths_of(const std::int64_t* shape, int ndim, Axes axes) {
  std::array<i64, 3> lengths{1, 1, 1};
  for (int dim = 0; dim < ndim; ++dim)
    lengths[dim == axes.rows ? 1 : axes.has(dim) ? 2 : 0] *= shape[dim];
  return lengths;
}

bool can_flatten(const View& dense) {
  return dense.size == 0 || dense.shape[0] == 1 || dense.strides[0] == dense.size / dense.shape[0];
}

Frame frame_of(const View& dense, Axes axes) {
  const auto [matrices, rows, columns] = lengths_of(dense.shape, dense.ndim, axes);
  Frame frame{};
  frame.whole_lengths[0] = frame.matrices = matrices;
  frame.whole_lengths[1] = frame.rows = rows;
  frame.whole_lengths[2] = frame.columns = columns;
  frame.end = dense.size;
  frame.box = {{}, matrices, rows, columns};

  // The stride of an axis of one element means nothing, so it is chosen to fit the other axis.
  const bool has_strides = dense.size > 0 && !axes.flattens;
  frame.column_stride = has_strides && columns > 1 ? dense.strides[axes.columns] : 1;
  frame.row_stride =
      has_strides && rows > 1 ? dense.strides[axes.rows] : frame.column_stride * columns;
  frame.is_row_major = frame.column_stride == 1 && frame.row_stride == columns;
  frame.is_transposed = has_strides && frame.row_stride < frame.column_stride;
  const bool swaps = frame.is_transposed;
  frame.minor = Divisor::of(swaps ? frame.row_stride : frame.column_stride);
  frame.inner = Divisor::of(swaps ? rows : columns);
  frame.outer = Divisor::of(swaps ? columns : rows);
  const i64 line = frame.minor.value * frame.inner.value;
  frame.middle =
      Divisor::of(frame.is_row_major ? 1 : (swaps ? frame.column_stride : frame.row_stride) / line);
  return frame;
}

Frame frame_of(i64 rows, i64 columns, bool is_column_major) {
  const std::int64_t shape[] = {rows, columns};
  const std::int64_t strides[] = {is_column_major ? 1 : columns, is_column_major ? rows : 1};
  return frame_of({nullptr, shape, strides, 2, rows * columns, {}, {}}, Axes::last_two(2));
}

Frame piece_of(Frame frame, i64 begin, i64 size) {
  frame.begin = begin;
  frame.end = begin + size;
  // A slab is the fewest matrices that fill a run of memory.
  const i64 in_slab = frame.minor.value * frame.middle.value;
  const i64 slab = in_slab * frame.rows * frame.columns;
  const i64 first_slab = begin / slab, slabs = (frame.end - 1) / slab - first_slab + 1;
  Box& box = frame.box;
  box = {{first_slab * in_slab, 0, 0}, slabs * in_slab, frame.rows, frame.columns};
  if (box.matrices > 1) return frame;

  const Site first = frame.site_of(begin), last = frame.site_of(frame.end - 1);
  if (frame.is_transposed || frame.rows == 1) {
    box.first.column = first.column;
    box.columns = last.column - first.column + 1;
  } else {
    box.first.row = first.row;
    box.rows = last.row - first.row + 1;
  }
  return frame;
}

bool is_laid_out_as(const View& state, Space space, const View& dense, Axes axes) {
  if (space == Space::kTensor) return state.ndim == 0;
  if (state.ndim != dense.ndim) return false;
  if (axes.flattens && space != Space::kRows) return false;
  for (int dim = 0; dim < dense.ndim; ++dim) {
    const bool is_gone = space == Space::kRows ? axes.counts_columns(dim) : dim == axes.rows;
    if (state.shape[dim] != (is_gone ? 1 : dense.shape[dim])) return false;
  }
  if (dense.size == 0) return is_row_major(state);

  const i64 line = lengths_of(dense.shape, dense.ndim, axes)[space == Space::kRows ? 1 : 2];
  for (int dim = 0; dim < dense.ndim; ++dim) {
    i64 stride = 1;
    if (!axes.has(dim)) {
      stride = dense.strides[dim] * line;
      for (const int axis : {axes.rows, axes.columns}) {
        if (dense.strides[axis] < dense.strides[dim]) stride /= dense.shape[axis];
      }
    }
    if (state.shape[dim] > 1 && state.strides[dim] != stride) return false;
  }
  return true;
}

}  // namespace fo
