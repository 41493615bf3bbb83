// Making the Frame of a tensor, and of a piece of one.
#pragma once

#include <array>

#include "core/frame.h"
#include "core/view.h"

namespace fo {

// Its matrices, rows and columns.
std::array<i64, 3> lengths_of(const std::int64_t* shape, int ndim, bool flattens = false);

// The members up to `box`, for a tensor that is whole.
Frame frame_of(const View& dense, bool flattens = false);

// Whether the first dimension is the slowest in memory, as a Program that flattens needs it to be.
bool can_flatten(const View& dense);

// For `size` elements from `begin`, of which there is at least one.
Frame piece_of(Frame whole, i64 begin, i64 size);

// Whether `state` has a number for each item of a side space of `dense`, in the Frame's order.
bool is_laid_out_as(const View& state, Space space, const View& dense);

}  // namespace fo
