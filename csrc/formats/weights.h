// Loading and storing weights, with a master or with stochastic rounding.
//
// Anyone may overwrite a parameter between steps, so a master is believed only as far as it agrees
// with its parameter: what is loaded is always within half an ulp of that.
#pragma once

#include "formats/storage.h"

namespace fo {

// A float32 as the nearest bfloat16 (ties away from zero) and its own low 16 bits, which read as a
// signed number are the distance from that.
struct SplitMaster {
  template <class Lanes>
  static FO_INLINE Values<Lanes> load(const Lanes& lanes, const void* param, const void* master) {
    using V = typename Lanes::Value;
    using Bits = typename Math<V>::Bits;
    const auto high = lanes.template read<typename Narrow<V>::Halves>(param);
    const auto low = lanes.template read<typename Narrow<V>::Halves>(master);
    Values<Lanes> values;
    FO_UNROLL
    for (int i = 0; i < Lanes::kValues; ++i) {
      const Bits bits = Narrow<V>::extend(high[i]) << 16;
      const Bits distance = (Narrow<V>::extend(low[i]) ^ 0x8000u) - 0x8000u;
      // From zero, infinity or NaN, a stale distance would reach a number of another kind.
      values[i] = bit_cast<V>((bits << 1) - 1u < 0xfeffffffu ? bits + distance : bits);
    }
    return values;
  }

  template <class Lanes>
  static FO_INLINE void store(const Lanes& lanes, void* param, void* master,
                              const Values<Lanes>& values) {
    using V = typename Lanes::Value;
    using Bits = typename Math<V>::Bits;
    Pack<typename Narrow<V>::Halves, Lanes::kValues> high, low;
    FO_UNROLL
    for (int i = 0; i < Lanes::kValues; ++i) {
      const Bits bits = canonical_bits(values[i]);
      high[i] = Narrow<V>::truncate((bits + 0x8000u) >> 16);
      low[i] = Narrow<V>::truncate(bits);
    }
    lanes.write(param, high);
    lanes.write(master, low);
  }
};

// A float32 copy beside a float16 parameter.
struct CopiedMaster {
  template <class Lanes>
  static FO_INLINE Values<Lanes> load(const Lanes& lanes, const void* param, const void* master) {
    using V = typename Lanes::Value;
    const auto halves = lanes.template read<typename Narrow<V>::Halves>(param);
    Values<Lanes> values = lanes.template read<V>(master);
    FO_UNROLL
    for (int i = 0; i < Lanes::kValues; ++i) {
      const auto rounded = Narrow<V>::extend(Narrow<V>::to_float16(values[i]));
      const V own = Narrow<V>::from_float16(halves[i]);
      values[i] = rounded == Narrow<V>::extend(halves[i]) ? values[i] : own;
    }
    return values;
  }

  template <class Lanes>
  static FO_INLINE void store(const Lanes& lanes, void* param, void* master,
                              const Values<Lanes>& values) {
    fo::store(lanes, DType::kFloat16, param, values);
    lanes.write(master, values);
  }
};

template <class Variant, class Lanes>
FO_INLINE Values<Lanes> load_weights(const Lanes& lanes, Formats formats, void* const* arrays) {
  if constexpr (Variant::kMayHaveMaster) {
    if (formats.has_master()) {
      return formats.output == DType::kBFloat16
                 ? SplitMaster::load(lanes, arrays[kOutput], arrays[kMaster])
                 : CopiedMaster::load(lanes, arrays[kOutput], arrays[kMaster]);
    }
  }
  return load(lanes, formats.output, arrays[kOutput]);
}

template <class Variant, class Lanes>
FO_INLINE void store_weights(const Lanes& lanes, Formats formats, void* const* arrays,
                             const Values<Lanes>& values,
                             [[maybe_unused]] const BitsOf<Lanes>& random) {
  if constexpr (Variant::kMayHaveMaster) {
    if (formats.has_master()) {
      return formats.output == DType::kBFloat16
                 ? SplitMaster::store(lanes, arrays[kOutput], arrays[kMaster], values)
                 : CopiedMaster::store(lanes, arrays[kOutput], arrays[kMaster], values);
    }
  }
  if constexpr (kSame<typename Variant::Real, float>) {
    if (formats.rounding == Rounding::kStochastic) {
      Pack<typename Narrow<typename Lanes::Value>::Halves, Lanes::kValues> halves;
      FO_UNROLL
      for (int i = 0; i < Lanes::kValues; ++i) {
        halves[i] = truncate_to_bfloat16(values[i], random[i] & 0xffffu);
      }
      return lanes.write(arrays[kOutput], halves);
    }
  }
  store(lanes, formats.output, arrays[kOutput], values);
}

}  // namespace fo
