// 4-bit state, format q4v1. docs/formats.md specifies it; a change needs a new version.
//
// Sixteen codes cannot span a block's values as those of formats/blocks.h do. So one code stands
// for the block's largest value, and the others lie on a grid that is fitted to the runner-up. A
// single outlier then costs its neighbours nothing.
//
// Both grids are made of powers of two, so a value that has not changed stays on its grid. A grid
// that moved with the values would add noise at every step, and a slow mean would grow without end.
#pragma once

#include "formats/blocks.h"

namespace fo {

// For each block, the largest of the keys, and the largest of those below that.
template <class Lanes>
FO_INLINE auto two_largest(const Lanes& lanes, const BitsOf<Lanes>& keys) {
  const auto top = lanes.block_max(own_extremes<Lanes>(keys));
  BitsOf<Lanes> others;
  FO_UNROLL
  for (int i = 0; i < Lanes::kValues; ++i) {
    others[i] = keys[i] == top[i / Lanes::kValuesPerScale] ? typename Lanes::Bits{} : keys[i];
  }
  return Pack<Pack<u32, Lanes::kScales>, 2>{{top, lanes.block_max(own_extremes<Lanes>(others))}};
}

// Gives each NaN its code. Looking for one by products keeps the work off a GPU's busy integer
// unit.
template <class Lanes>
FO_INLINE void mark_nans(const Values<Lanes>& values, u32 code, BitsOf<Lanes>& codes) {
  using V = typename Lanes::Value;
  V probe{};
  FO_UNROLL
  for (int i = 0; i < Lanes::kValues; ++i) probe = fma(0.0f, values[i], probe);
  if (!Math<V>::any(probe != probe)) return;
  FO_UNROLL
  for (int i = 0; i < Lanes::kValues; ++i) {
    codes[i] = values[i] != values[i] ? typename Lanes::Bits{} + code : codes[i];
  }
}

template <bool kSigned>
struct NibbleCode;

// A code for each power of two. Smaller values are raised to the grid's lowest, which bounds what
// the rounding of a first moment in the same block can do to an update.
template <>
struct NibbleCode<false> {
  static constexpr u32 kOctaves = 13, kTop = 14, kNaN = 15;  // and code 0 is zero

  template <class V, class Bits>
  static FO_INLINE V decode(Bits code, u32 scale) {
    // One product makes zero of one special code, and NaN of the other.
    const Bits bits =
        code - 1 < kOctaves ? (code + ((scale & 0xff) - 1)) << 23 : code * (0x7fc00000u / kNaN + 1);
    return bit_cast<V>(code == kTop ? Bits{} + (scale >> 8 << 23) : bits);
  }

  template <class Lanes>
  static FO_INLINE void store(const Lanes& lanes, void* array, void* scales,
                              const Values<Lanes>& values, const BitsOf<Lanes>& random) {
    using Bits = typename Lanes::Bits;
    // The exponent of each is the rounded value. Its fraction breaks ties, so that only one value
    // counts as the largest: a second outlier must raise the grid, as it widens the signed one.
    BitsOf<Lanes> dithered, codes;
    FO_UNROLL
    for (int i = 0; i < Lanes::kValues; ++i) {
      dithered[i] = BlockCode<false>::magnitude_of(values[i]) + (random[i] >> 9);
    }
    const auto largest = two_largest(lanes, dithered);

    Pack<u32, Lanes::kScales> scale;
    FO_UNROLL
    for (int block = 0; block < Lanes::kScales; ++block) {
      const u32 top = largest[0][block], highest = largest[1][block] >> 23;
      const u32 lowest = maximum(highest, u32{kOctaves}) - (kOctaves - 1);
      scale[block] = top >> 23 << 8 | lowest;
      FO_UNROLL
      for (int j = 0; j < Lanes::kValuesPerScale; ++j) {
        const int i = block * Lanes::kValuesPerScale + j;
        const Bits exponent = dithered[i] >> 23;
        Bits code = maximum(exponent, Bits{} + lowest) - (lowest - 1);
        code = dithered[i] == top ? Bits{} + kTop : code;
        codes[i] = exponent == 0 ? Bits{} : code;
      }
    }
    mark_nans<Lanes>(values, kNaN, codes);
    lanes.write_nibbles(array, codes);
    lanes.write_scales(scales, scale);
  }
};

// A sign, and from 0 to 6 steps. An even grid is finest where the large values are, which decide
// most of an update.
template <>
struct NibbleCode<true> {
  static constexpr u32 kTop = 7, kSign = 8, kNaN = kSign;  // which would be minus zero
  static constexpr u32 kWidestGap = 63, kLeastBias = 4, kLargest = 0x7e800000;  // 2^126

  // The bias is 8 steps. Adding it to a magnitude on the grid leaves the code in the top three bits
  // of the fraction.
  static FO_INLINE u32 bias_of(u32 scale) {
    const u32 highest = (scale >> 8) + 1, gap = scale & kWidestGap;
    return (maximum(highest, gap + kLeastBias) - gap) << 23;
  }

  template <class V, class Bits>
  static FO_INLINE V decode(Bits code, u32 scale) {
    const u32 bias = bias_of(scale);
    const Bits steps = code & kTop;
    const V on_grid = bit_cast<V>((steps << 20) + bias) - bit_cast<float>(bias);
    const Bits bits = steps == kTop ? Bits{} + (scale >> 6 << 21) : bit_cast<Bits>(on_grid);
    return bit_cast<V>(code == kNaN ? Bits{} + 0x7fc00000u : bits | (code << 28 & 0x80000000u));
  }

  // Each magnitude is rounded twice, by the same random number: to two bits of fraction, which
  // picks the largest and the step, and to the grid. The two agree from four steps up, so the
  // choice between them adds no bias.
  template <class Lanes>
  static FO_INLINE void store(const Lanes& lanes, void* array, void* scales,
                              const Values<Lanes>& values, const BitsOf<Lanes>& random) {
    using V = typename Lanes::Value;
    using Bits = typename Lanes::Bits;
    BitsOf<Lanes> magnitude, rounded, codes;
    FO_UNROLL
    for (int i = 0; i < Lanes::kValues; ++i) {
      magnitude[i] = minimum(BlockCode<false>::magnitude_of(values[i]), Bits{} + kLargest);
      rounded[i] = (magnitude[i] + (random[i] >> 11)) >> 21;
    }
    const auto largest = two_largest(lanes, rounded);

    Pack<u32, Lanes::kScales> scale;
    FO_UNROLL
    for (int block = 0; block < Lanes::kScales; ++block) {
      const u32 top = largest[0][block], gap = (top >> 2) - ((largest[1][block] + 1) >> 2);
      // With a wider gap the grid would be far too coarse, so the other values become zero.
      const u32 most_steps = gap > kWidestGap ? 0 : kTop - 1;
      scale[block] = top << 6 | minimum(gap, u32{kWidestGap});
      const u32 bias = bias_of(scale[block]), top_code = top > 0 ? kTop : 0;
      FO_UNROLL
      for (int j = 0; j < Lanes::kValuesPerScale; ++j) {
        const int i = block * Lanes::kValuesPerScale + j;
        const Bits biased = bit_cast<Bits>(bit_cast<V>(magnitude[i]) + bit_cast<float>(bias));
        Bits code = minimum((biased - bias + (random[i] >> 12)) >> 20, Bits{} + most_steps);
        code = rounded[i] == top ? Bits{} + top_code : code;
        // The sum carries into the sign's place unless the code is zero, which has no sign.
        codes[i] = code | ((code + kTop) & bit_cast<Bits>(values[i]) >> 28 & kSign);
      }
    }
    mark_nans<Lanes>(values, kNaN, codes);
    lanes.write_nibbles(array, codes);
    lanes.write_scales(scales, scale);
  }
};

template <bool kSigned, class Lanes>
FO_INLINE Values<Lanes> load_nibbles(const Lanes& lanes, const void* array, const void* scales) {
  const auto codes = lanes.read_nibbles(array);
  const auto scale = lanes.read_scales(scales);
  Values<Lanes> values;
  FO_UNROLL
  for (int i = 0; i < Lanes::kValues; ++i) {
    values[i] = NibbleCode<kSigned>::template decode<typename Lanes::Value>(
        codes[i], scale[i / Lanes::kValuesPerScale]);
  }
  return values;
}

}  // namespace fo
