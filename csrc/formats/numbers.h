// Conversions between float and the 16-bit formats. The to_ functions round to nearest even.
#pragma once

#include "core/math.h"
#include "core/operands.h"

namespace fo {

// The value type's view of 16-bit and 8-bit storage. Specialised for vectors in cpu/vector.h.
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

  static FO_INLINE float from_float16(u16 half) {
#if defined(__CUDA_ARCH__)
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
    return x;
#else
    const u32 sign = (half & 0x8000u) << 16;
    const u32 rest = half & 0x7fffu;
    if (rest < 0x400) return bit_cast<float>(sign | bit_cast<u32>(rest * 0x1p-24f));
    const u32 exponent_shift = rest >= 0x7c00 ? 255 - 31 : 127 - 15;
    return bit_cast<float>(sign | ((rest << 13) + (exponent_shift << 23)));
#endif
  }

  static FO_INLINE u16 to_float16(float x) {
#if defined(__CUDA_ARCH__)
    u16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
    return half;
#else
    const u32 sign = (bit_cast<u32>(x) >> 16) & 0x8000;
    const u32 rest = bit_cast<u32>(x) & 0x7fffffff;
    if (x != x) return 0x7e00;
    if (rest >= bit_cast<u32>(65520.0f)) return truncate(sign | 0x7c00);
    if (rest < bit_cast<u32>(0x1p-14f)) {
      // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the sum does the rounding.
      return truncate(sign | (bit_cast<u32>(bit_cast<float>(rest) + 0.5f) - bit_cast<u32>(0.5f)));
    }
    const u32 rounded = rest + 0xfff + ((rest >> 13) & 1);
    return truncate(sign | ((rounded - ((127 - 15) << 23)) >> 13));
#endif
  }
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
#if __CUDA_ARCH__ >= 800
  u16 half;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half) : "f"(x));
  return half;
#else
  return truncate_to_bfloat16(x, 0x7fffu + (bit_cast<typename Math<V>::Bits>(x) >> 16 & 1u));
#endif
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
