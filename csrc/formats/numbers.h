// Conversions between float and the 16-bit formats. The to_ functions round to nearest even.
#pragma once

#include "core/math.h"
#include "core/operands.h"
#include "vendor/intrinsics.h"

namespace fo {

// The value type's view of narrow storage. Specialised for vectors in cpu/vector.h.
template <class V>
struct Narrow;

template <>
struct Narrow<float> {
  using Halves = u16;
  using Bytes = u8;

  static FO_INLINE u32 extend(u16 halves) { return halves; }
  static FO_INLINE u16 truncate(u32 bits) { return static_cast<u16>(bits); }
  static FO_INLINE u32 extend_bytes(u8 bytes) { return bytes; }
  static FO_INLINE u8 truncate_to_bytes(u32 bits) { return static_cast<u8>(bits); }

  static FO_INLINE float from_float16(u16 half) { return vendor::from_float16(half); }
  static FO_INLINE u16 to_float16(float x) { return vendor::to_float16(x); }
};

template <class V>
FO_INLINE V from_bfloat16(typename Narrow<V>::Halves halves) {
  return bit_cast<V>(Narrow<V>::extend(halves) << 16);
}

// With every NaN made one that no rounding can carry out of.
template <class V>
FO_INLINE typename Math<V>::Bits canonical_bits(V x) {
  using Bits = typename Math<V>::Bits;
  return x != x ? Bits{} + 0x7fc00000u : bit_cast<Bits>(x);
}

// `bias`, below 2^16, is added to the bits that are cut off. A random one rounds stochastically.
template <class V>
FO_INLINE typename Narrow<V>::Halves truncate_to_bfloat16(V x, typename Math<V>::Bits bias) {
  return Narrow<V>::truncate((canonical_bits(x) + bias) >> 16);
}

template <class V>
FO_INLINE typename Narrow<V>::Halves to_bfloat16(V x) {
  if constexpr (vendor::kHasToBFloat16) {
    return vendor::to_bfloat16(x);
  } else {
    return truncate_to_bfloat16(x, 0x7fffu + (bit_cast<typename Math<V>::Bits>(x) >> 16 & 1u));
  }
}

template <class V>
FO_INLINE V from_halves(DType dtype, typename Narrow<V>::Halves halves) {
  return dtype == DType::kBFloat16 ? from_bfloat16<V>(halves) : Narrow<V>::from_float16(halves);
}

template <class V>
FO_INLINE typename Narrow<V>::Halves to_halves(DType dtype, V x) {
  return dtype == DType::kBFloat16 ? to_bfloat16(x) : Narrow<V>::to_float16(x);
}

FO_INLINE double read(const Number& number) {
  if (!number.indirect) return bit_cast<double>(number.bits);
  const void* address = reinterpret_cast<const void*>(number.bits);
  switch (number.dtype) {
    case DType::kFloat64: return *static_cast<const double*>(address);
    case DType::kFloat32: return *static_cast<const float*>(address);
    default: return from_halves<float>(number.dtype, *static_cast<const u16*>(address));
  }
}

}  // namespace fo
