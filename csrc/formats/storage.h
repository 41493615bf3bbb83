// Loading and storing the elements that a thread works on at once, in any dtype.
//
// A backend says which elements those are with a "lanes" type:
//   Value, kValues            they are held as kValues items of type Value
//   read<T>(array)            their raw contents, as Pack<T, kValues>
//   write(array, pack)        the reverse. Neither touches memory past the tensor's end, and lanes
//                             past the end read as zero
//   read_bytes, write_bytes   those two for bytes. Each is read into the low end of a word of
//                             Bits, and written from the top end
//   read_nibbles, write_nibbles   for 4-bit codes, each at the low end of a word of Bits. The array
//                             holds whole blocks, and the end of its last is written as zero
//   Wide, kWides, widen()     the same elements as doubles
//   kTallies                  how many Wide accumulators a running sum is spread over
//   random(stream, map)       each element's random word, as Pack<Bits, kValues>. The IndexMap is
//                             null unless the tensor is a scattered shard
//   kScales, kValuesPerScale  how the values fall into the blocks of coded state
//   block_max(most)           the unsigned maximum of each block, given that of each of its lanes.
//                             The block may span threads
//   read_scales(array), write_scales(array, scales)   one u16 for each block
//   kRuns, first_of_run(run), length_of_run(run)      the elements, as equal runs of consecutive
//                             ones; a run's length leaves out what is past the tensor's end
//   kHasWholeRuns             promises that each run is whole, and in one row if the pass cares
//   kRunAlignment             to how many elements a run of another array must be aligned
//   raise(flag)               sets a flag that other threads may be setting too
#pragma once

#include "core/shard.h"
#include "formats/numbers.h"
#include "formats/philox.h"

namespace fo {

template <class Lanes>
using Values = Pack<typename Lanes::Value, Lanes::kValues>;

template <class Lanes>
using BitsOf = Pack<typename Lanes::Bits, Lanes::kValues>;

template <class Lanes>
using Tally = Pack<typename Lanes::Wide, Lanes::kTallies>;

// float for a kernel that computes in double; otherwise the kernel's own value type.
template <class V>
using SingleOf = Choose<kSame<V, double>, float, V>;

template <class Lanes>
FO_INLINE Values<Lanes> load(const Lanes& lanes, DType dtype, const void* array) {
  using Single = SingleOf<typename Lanes::Value>;
  if constexpr (kSame<typename Lanes::Value, double>) {
    if (dtype == DType::kFloat64) return lanes.template read<double>(array);
  }
  Values<Lanes> values;
  if (size_of(dtype) == 2) {
    const auto halves = lanes.template read<typename Narrow<Single>::Halves>(array);
    FO_UNROLL
    for (int i = 0; i < Lanes::kValues; ++i) values[i] = from_halves<Single>(dtype, halves[i]);
  } else {
    const auto singles = lanes.template read<Single>(array);
    FO_UNROLL
    for (int i = 0; i < Lanes::kValues; ++i) values[i] = singles[i];
  }
  return values;
}

template <class Lanes>
FO_INLINE void store(const Lanes& lanes, DType dtype, void* array, const Values<Lanes>& values) {
  using Single = SingleOf<typename Lanes::Value>;
  if constexpr (kSame<typename Lanes::Value, double>) {
    if (dtype == DType::kFloat64) return lanes.write(array, values);
  }
  if (size_of(dtype) == 2) {
    Pack<typename Narrow<Single>::Halves, Lanes::kValues> halves;
    FO_UNROLL
    for (int i = 0; i < Lanes::kValues; ++i) halves[i] = to_halves<Single>(dtype, values[i]);
    lanes.write(array, halves);
  } else {
    Pack<Single, Lanes::kValues> singles;
    FO_UNROLL
    for (int i = 0; i < Lanes::kValues; ++i) singles[i] = values[i];
    lanes.write(array, singles);
  }
}

// Adds the squares of `values` to `tally`. A float's square is exact in double and cannot overflow.
template <class Lanes>
FO_INLINE void add_squares(const Lanes& lanes, const Values<Lanes>& values, Tally<Lanes>& tally) {
  const auto wide = lanes.widen(values, 0.0);
  FO_UNROLL
  for (int i = 0; i < Lanes::kWides; ++i) tally[i % Lanes::kTallies] += wide[i] * wide[i];
}

}  // namespace fo
