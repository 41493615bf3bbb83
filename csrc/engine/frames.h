// Making the Frame of a tensor, and of a piece of one.
#pragma once

#include <array>

#include "core/frame.h"
#include "core/view.h"

namespace fo {

// The dimensions that count a tensor's rows and its columns. One that it lacks is negative.
struct Axes {
  int rows, columns;
  bool flattens = false;  // then every dimension but the first counts columns

  static Axes last_two(int ndim) { return {ndim - 2, ndim - 1}; }
  static Axes first_and_rest() { return {0, 1, true}; }
  // In their own order. Of two equal dimensions, the later counts as the larger.
  static Axes largest_two(const std::int64_t* shape, int ndim);

  bool has(int dim) const { return flattens || dim == rows || dim == columns; }
  bool counts_columns(int dim) const { return has(dim) && dim != rows; }
};

// Its matrices, rows and columns.
std::array<i64, 3> lengths_of(const std::int64_t* shape, int ndim, Axes axes);

// The members up to `box`, for a tensor that is whole.
Frame frame_of(const View& dense, Axes axes);

// Of one matrix that is a run of memory.
Frame frame_of(i64 rows, i64 columns, bool is_column_major);

// Whether the first dimension is the slowest in memory, as a Program that flattens needs it to be.
bool can_flatten(const View& dense);

// For `size` elements from `begin`, of which there is at least one.
Frame piece_of(Frame whole, i64 begin, i64 size);

// Whether `state` has a number for each item of a side space of `dense`, in the Frame's order.
bool is_laid_out_as(const View& state, Space space, const View& dense, Axes axes);

}  // namespace fo
