// Loading and storing a rule's state in any of its formats.
//
// The narrow ones round stochastically: to nearest, a mean that moves by a thousandth would never
// move at all. They use the top of each random word, and the weights its low half.
#pragma once

#include "formats/nibbles.h"

namespace fo {

// `signed_state` is false for state that is never negative.
template <class Variant, class Lanes>
FO_INLINE Values<Lanes> load_state(const Lanes& lanes, Formats formats, void* const* arrays, int k,
                                   bool signed_state) {
  const void* array = arrays[kFirstState + k];
  if constexpr (Variant::kMayHaveScales) {
    const void* scales = arrays[kFirstScales + k];
    if (formats.state == Encoding::kInt4) {
      return signed_state ? load_nibbles<true>(lanes, array, scales)
                          : load_nibbles<false>(lanes, array, scales);
    }
    if (formats.state == Encoding::kInt8) {
      return signed_state ? BlockCode<true>::load(lanes, array, scales)
                          : BlockCode<false>::load(lanes, array, scales);
    }
  }
  if constexpr (kSame<typename Variant::Real, float>) {
    if (formats.state == Encoding::kBFloat16) return load(lanes, DType::kBFloat16, array);
    return load(lanes, DType::kFloat32, array);
  } else {
    return load(lanes, DType::kFloat64, array);
  }
}

template <class Variant, class Lanes>
FO_INLINE void store_state(const Lanes& lanes, Formats formats, void* const* arrays, int k,
                           bool signed_state, const Values<Lanes>& values,
                           [[maybe_unused]] const BitsOf<Lanes>& random) {
  void* array = arrays[kFirstState + k];
  if constexpr (Variant::kMayHaveScales) {
    void* scales = arrays[kFirstScales + k];
    if (formats.state == Encoding::kInt4) {
      return signed_state ? NibbleCode<true>::store(lanes, array, scales, values, random)
                          : NibbleCode<false>::store(lanes, array, scales, values, random);
    }
    if (formats.state == Encoding::kInt8) {
      return signed_state ? BlockCode<true>::store(lanes, array, scales, values, random)
                          : BlockCode<false>::store(lanes, array, scales, values, random);
    }
  }
  if constexpr (kSame<typename Variant::Real, float>) {
    if (formats.state != Encoding::kBFloat16) return store(lanes, DType::kFloat32, array, values);
    Pack<typename Narrow<typename Lanes::Value>::Halves, Lanes::kValues> halves;
    FO_UNROLL
    for (int i = 0; i < Lanes::kValues; ++i) {
      halves[i] = truncate_to_bfloat16(values[i], random[i] >> 16);
    }
    lanes.write(array, halves);
  } else {
    store(lanes, DType::kFloat64, array, values);
  }
}

}  // namespace fo
