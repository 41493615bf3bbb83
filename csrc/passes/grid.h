// How a pass on the grid is cut up, and where its sums go. The host and the kernels share this.
//
// A unit is one band of rows by one strip of columns, in one matrix. Each unit makes a partial sum
// for each of its rows or columns. If a row has one strip, or a column one band, that partial sum
// is the result and goes straight to its place. Otherwise a fold combines the partial sums in
// order.
#pragma once

#include "passes/prepare.h"
#include "rules/passes.h"

namespace fo {

struct Tiling {
  Divisor strips, bands;  // of one matrix; at least one of each, even if it is empty
  int strip, band;        // the most columns and rows that a unit has
  int interleave;         // a power of two: this many bands take turns at consecutive rows
  int units_in_tile;
  i64 tiles;
  i64 first_partial;  // of this tensor, among those of the launch
};

struct Unit {
  i64 matrix, band, strip;  // counted within the Box
  i64 first_row, first_column;

  FO_INLINE Unit(const Tiling& tiling, i64 index) {
    // The bands that take turns come first, so that neighbouring units read neighbouring rows.
    const i64 place = index & (tiling.interleave - 1);
    index >>= bit_length(tiling.interleave) - 1;
    strip = tiling.strips.take_from(index);
    matrix = index * tiling.interleave + place;
    band = tiling.bands.take_from(matrix);
    first_row = (band - place) * tiling.band + place;
    first_column = strip * tiling.strip;
  }
};

enum class Way : u8 { kWhole, kAcross, kDown };

FO_INLINE constexpr Way way_of(Slot sum) {
  if (sum.space == Space::kTensor) return Way::kWhole;
  return sum.space == Space::kColumns ? Way::kDown : Way::kAcross;
}

// The results of one Sum slot that a box has a part in. They are consecutive.
struct SumShape {
  i64 first;  // among Sides::sums
  i64 count, parts;
  bool is_direct;

  FO_INLINE SumShape(Slot sum, Space passed, const Frame& frame, const Tiling& tiling) {
    const Box box = frame.box_of(passed);
    const Way way = way_of(sum);
    const bool is_across = way == Way::kAcross;
    first = frame.first_sum(sum.space, sum.index) + frame.index_in(sum.space, passed, box.first);
    count = way == Way::kWhole ? 1 : box.matrices * (is_across ? box.rows : box.columns);
    parts = way == Way::kWhole ? tiling.tiles : (is_across ? tiling.strips : tiling.bands).value;
    is_direct = parts == 1;
  }

  FO_INLINE i64 partials() const { return is_direct ? 0 : parts * count; }
};

// Takes a unit's partial sums of one slot.
struct Sink {
  double* results;
  i64 count;
  bool adds_up;

  FO_INLINE void put(Fold fold, i64 part, i64 index, double sum) const {
    double& place = results[part * count + index];
    place = adds_up ? combine_by(fold, place, sum) : sum;
  }
};

// For output `j` of a pass. `partials` are the launch's.
template <class Pass>
FO_INLINE Sink sink_of(int j, const Frame& frame, const Sides& sides, const Tiling& tiling,
                       double* partials) {
  partials += tiling.first_partial;
  FO_UNROLL
  for (int i = 0; i < Pass::kOutputs; ++i) {
    if (i >= j || Pass::output(i).kind != Slot::kSum) continue;
    partials += SumShape(Pass::output(i), Pass::kSpace, frame, tiling).partials();
  }
  const SumShape shape(Pass::output(j), Pass::kSpace, frame, tiling);
  if (shape.is_direct) return {sides.sums + shape.first, shape.count, sides.adds_up};
  return {partials, shape.count, false};
}

// Result i combines the partial sums first_partial + i + part * stride, for each part in turn. Its
// place is first_result + i * pitch.
struct FoldJob {
  i64 first_partial, stride, parts;
  i64 first_result, count;
  u32 pitch;
  Fold fold;
};

// Whether output `j` of a pass is a sum that goes that way.
template <class Pass>
FO_INLINE constexpr bool goes(int j, Way way) {
  return Pass::output(j).kind == Slot::kSum && way_of(Pass::output(j)) == way;
}

}  // namespace fo
