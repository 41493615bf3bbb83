// 8-bit state, format q8v1. docs/formats.md specifies it; a change needs a new version.
//
// A float's bits, read as an integer, are a piecewise linear logarithm. Each block lays an even
// grid over those integers, from its smallest magnitude to its largest, as fine as the codes allow.
// So every value keeps its relative precision, and an outlier costs its neighbours a few bits of
// that instead of pushing them to zero.
#pragma once

#include "formats/storage.h"

namespace fo {

// The largest or the smallest of the words that each lane has of each block.
template <class Lanes, bool kLargest = true>
FO_INLINE auto own_extremes(const BitsOf<Lanes>& words) {
  Pack<typename Lanes::Bits, Lanes::kScales> found;
  FO_UNROLL
  for (int i = 0; i < Lanes::kValues; ++i) {
    auto& own = found[i / Lanes::kValuesPerScale];
    if (i % Lanes::kValuesPerScale == 0) own = words[i];
    own = kLargest ? maximum(own, words[i]) : minimum(own, words[i]);
  }
  return found;
}

template <bool kSigned>
struct BlockCode {
  static constexpr int kCodeBits = kSigned ? 7 : 8;
  static constexpr u32 kNaN = (1u << kCodeBits) - 1;             // and code 0 is zero
  static constexpr u32 kLeast = 0x00800000, kMost = 0x7f000000;  // the bits of 2^-126 and 2^127

  // Code c stands for the bits base + ((c - 1) << shift).
  struct Grid {
    u32 base;
    u32 shift;  // from 16 to 23, so that powers of two lie on the grid

    static FO_INLINE Grid from_scale(u32 scale) { return {scale >> 3 << 18, 16 + (scale & 7)}; }
    FO_INLINE u32 scale() const { return base >> 18 << 3 | (shift - 16); }

    static FO_INLINE Grid spanning(u32 low, u32 high) {
      // Seven bits cannot span every exponent, so what lies 2^60 below the largest value becomes
      // zero. Eight span every finite one, and give up the lowest only to make room for infinity.
      constexpr u32 kWidest = kSigned ? 120u << 22 : 253u << 23;
      if (high - low > kWidest) low = high - kWidest;
      low = low >> 18 << 18;
      // The extra sixteenth leaves room for the two special codes, and for rounding both ends out.
      const int needed = bit_length((high - low) + ((high - low) >> 4)) - kCodeBits;
      const u32 shift = needed < 16 ? 16 : needed > 23 ? 23 : needed;
      return {low >> shift << shift, shift};
    }
  };

  // NaN and denormals count as zero. Signed values saturate at 2^127, from where nothing rounds up.
  // A second moment that has overflowed stays infinite: a smaller one would enlarge the update.
  template <class V>
  static FO_INLINE auto magnitude_of(V x) {
    using Bits = typename Math<V>::Bits;
    if constexpr (vendor::kHasFlushedMagnitude) {
      const V magnitude = vendor::flushed_magnitude(x);
      return bit_cast<Bits>(kSigned ? FO_LIBM(fminf)(magnitude, 0x1p127f) : magnitude);
    } else {
      const Bits bits = bit_cast<Bits>(x) & 0x7fffffffu;
      Bits capped = bits;
      if constexpr (kSigned) capped = minimum(bits, Bits{} + kMost);
      return bit_cast<V>(bits) >= 0x1p-126f ? capped : Bits{};
    }
  }

  template <class Lanes>
  static FO_INLINE Values<Lanes> load(const Lanes& lanes, const void* array, const void* scales) {
    using V = typename Lanes::Value;
    using Bits = typename Math<V>::Bits;
    const auto bytes = lanes.read_bytes(array);
    const auto scale = lanes.read_scales(scales);
    Values<Lanes> values;
    FO_UNROLL
    for (int i = 0; i < Lanes::kValues; ++i) {
      const Grid grid = Grid::from_scale(scale[i / Lanes::kValuesPerScale]);
      const Bits code = kSigned ? bytes[i] & kNaN : bytes[i], above = code - 1;
      // One product makes zero of one special code, and NaN of the other.
      const Bits bits = above < kNaN - 1 ? vendor::shifted_left(above, grid.shift) + grid.base
                                         : code * (0x7fc00000u / kNaN + 1);
      values[i] = bit_cast<V>(kSigned ? bits | (bytes[i] << 24 & 0x80000000u) : bits);
    }
    return values;
  }

  // Rounds up with the probability that the top bits of `random` give.
  template <class Lanes>
  static FO_INLINE void store(const Lanes& lanes, void* array, void* scales,
                              const Values<Lanes>& values, const BitsOf<Lanes>& random) {
    using Bits = typename Lanes::Bits;
    // Nearly always, magnitude_of would change nothing but the sign.
    BitsOf<Lanes> magnitude;
    FO_UNROLL
    for (int i = 0; i < Lanes::kValues; ++i) {
      magnitude[i] = bit_cast<Bits>(values[i]) & (kSigned ? 0x7fffffffu : ~0u);
    }
    auto most = own_extremes<Lanes>(magnitude), least = own_extremes<Lanes, false>(magnitude);
    bool is_rare = false;
    FO_UNROLL
    for (int block = 0; block < Lanes::kScales; ++block) {
      is_rare |= Math<typename Lanes::Value>::any(least[block] < kLeast || most[block] > kMost);
      least[block] = 0u - least[block];  // the maximum of these is the smallest that is not zero
    }
    if (is_rare) {
      BitsOf<Lanes> negated;
      FO_UNROLL
      for (int i = 0; i < Lanes::kValues; ++i) {
        magnitude[i] = magnitude_of(values[i]);
        negated[i] = 0u - magnitude[i];
      }
      most = own_extremes<Lanes>(magnitude);
      least = own_extremes<Lanes>(negated);
    }
    const auto high = lanes.block_max(most), negated_low = lanes.block_max(least);

    Pack<u32, Lanes::kScales> scale;
    BitsOf<Lanes> bytes;
    FO_UNROLL
    for (int block = 0; block < Lanes::kScales; ++block) {
      const Grid grid = Grid::spanning(0u - negated_low[block], high[block]);
      scale[block] = grid.scale();
      const u32 spacing = 1u << grid.shift;
      const u32 origin = maximum(grid.base, spacing) - spacing;  // a block of zeros has base 0
      FO_UNROLL
      for (int j = 0; j < Lanes::kValuesPerScale; ++j) {
        const int i = block * Lanes::kValuesPerScale + j;
        const Bits height = maximum(magnitude[i], Bits{} + origin) - origin;
        bytes[i] = vendor::shifted_left(height, 24 - grid.shift) + (random[i] >> 8);
        if (kSigned) bytes[i] |= bit_cast<Bits>(values[i]) & 0x80000000u;
      }
    }
    if (is_rare) {
      FO_UNROLL
      for (int i = 0; i < Lanes::kValues; ++i) {
        bytes[i] = values[i] != values[i] ? Bits{} + (kNaN << 24) : bytes[i];
      }
    }
    lanes.write_bytes(array, bytes);
    lanes.write_scales(scales, scale);
  }
};

}  // namespace fo
