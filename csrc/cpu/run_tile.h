// A pass over one tile, in the instruction set that the including file is compiled for.
#pragma once

#include "cpu/lanes.h"
#include "cpu/tile.h"
#include "passes/average.h"
#include "passes/pass.h"

namespace fo::cpu {
namespace {

template <class Real>
using ValueOf = Choose<kSame<Real, float>, Floats, Real>;

// All passes share one copy of this loop, which finds the tile's weights in the cache.
template <class Variant, bool kStarts>
__attribute__((noinline)) void average_tile(const Tile& tile, typename Variant::Real share,
                                            bool average_is_nearer) {
  const Formats formats = Variant::formats(tile.formats);
  const Operands tensor = *tile.tensor;
  const auto take = [&](const auto& lanes) {
    if (kStarts) return start_average<Variant>(lanes, formats, tensor.arrays);
    advance_average<Variant>(lanes, formats, tensor.arrays, share, average_is_nearer);
  };
  using Value = ValueOf<typename Variant::Real>;
  i64 first = tile.begin;
  for (; first + kLine <= tile.end; first += kLine) take(Lanes<Value, kLine, true>{first, kLine});
  if (first < tile.end) take(Lanes<Value, kLine, false>{first, static_cast<int>(tile.end - first)});
}

template <class Pass, class Variant>
void run_tile(const void* erased_args, const Tile& tile) {
  using Real = typename Variant::Real;
  constexpr int kTail = Variant::kMayHaveScales ? kScaleBlock : kLine;
  constexpr int kWide = kVectorsForNarrowState * Math<Floats>::kLanes;
  constexpr int kBlock = Variant::kStateBytes < 4 && kWide > kTail ? kWide : kTail;
  using Whole = Lanes<ValueOf<Real>, kBlock, true>;
  using Tail = Lanes<ValueOf<Real>, kTail, false>;

  // Local copies, which the compiler knows that no store to an array can change.
  const auto& args = *static_cast<const typename Pass::Args*>(erased_args);
  const auto constants = Pass::template begin<Real>(args, tile.tensor->tensor_index);
  const Formats formats = Variant::formats(tile.formats);
  const Operands tensor = *tile.tensor;
  const i64 end = tile.end;

  [[maybe_unused]] const bool has_average = tensor.arrays[kAverage] && !constants.idle;
  Tallies<Pass, Whole> tallies(args);
  if (!constants.idle || Pass::outline().takes_statistics) {
    if constexpr (Pass::outline().averages()) {
      if (has_average && constants.starts_average) average_tile<Variant, true>(tile, 0, false);
    }
    i64 first = tile.begin;
    for (; first + kBlock <= end; first += kBlock) {
      Pass::template run<Variant>(Whole{first, kBlock}, constants, formats, tensor.arrays,
                                  tallies.of);
    }
    for (; first < end; first += kTail) {
      const Tail tail{first, static_cast<int>(end - first < kTail ? end - first : kTail)};
      Pass::template run<Variant>(tail, constants, formats, tensor.arrays, tallies.of);
    }
    if constexpr (Pass::outline().averages()) {
      if (has_average) {
        average_tile<Variant, false>(tile, constants.average_share, constants.average_is_nearer);
      }
    }
  }
  if constexpr (kSumsOf<Pass> > 0) {
    for (int sum = 0; sum < kSumsOf<Pass>; ++sum) tile.sums[sum] = tallies.total(args, sum);
  }
}

template <class Pass, class Variant>
void run_once(const void* args, const Tile& tile) {
  Pass::template run_once<typename Variant::Real>(*static_cast<const StepArgs*>(args),
                                                  tile.tensor->tensor_index, tile.tensor->arrays);
}

}  // namespace
}  // namespace fo::cpu
