// The vector types of the instruction set that this file is compiled for, with the few operations
// that the compiler's vector extensions lack.
#pragma once

#include "formats/numbers.h"

#if defined(FO_ISA_avx512) || defined(FO_ISA_avx2)
// GCC 12 warns about the values that its own AVX-512 intrinsics leave undefined on purpose.
#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(FO_ISA_neon)
#include <arm_neon.h>
#endif

namespace fo {

#if defined(FO_ISA_scalar)

using Floats = float;

#else

#if defined(FO_ISA_avx512)
constexpr int kVectorBytes = 64;
#elif defined(FO_ISA_avx2)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Doubles = double __attribute__((vector_size(kVectorBytes)));
using Words = u32 __attribute__((vector_size(kVectorBytes)));
using HalfWords = u16 __attribute__((vector_size(kVectorBytes / 2)));
using Longs = u64 __attribute__((vector_size(kVectorBytes)));
using Octets = u8 __attribute__((vector_size(kVectorBytes / 4)));
using Nibbles = Choose<kVectorBytes == 64, u64, Choose<kVectorBytes == 32, u32, u16> >;
using Mask = decltype(Floats{} != Floats{});

// evens() and odds() work on each four words: they take two of a's four, and then two of b's.
namespace {
namespace isa {

#if defined(FO_ISA_avx512)

FO_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
FO_INLINE Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }
FO_INLINE bool any(Mask m) { return _mm512_test_epi32_mask(__m512i(m), __m512i(m)) != 0; }
FO_INLINE Doubles low(Floats x) { return _mm512_cvtps_pd(_mm512_castps512_ps256(x)); }
FO_INLINE Doubles high(Floats x) { return _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1)); }
FO_INLINE Words extend(HalfWords h) { return Words(_mm512_cvtepu16_epi32(__m256i(h))); }
FO_INLINE HalfWords truncate(Words w) { return HalfWords(_mm512_cvtepi32_epi16(__m512i(w))); }
FO_INLINE Words extend_bytes(Octets b) { return Words(_mm512_cvtepu8_epi32(__m128i(b))); }
FO_INLINE Octets truncate_to_bytes(Words w) { return Octets(_mm512_cvtepi32_epi8(__m512i(w))); }
FO_INLINE Words extend_nibbles(Nibbles n) {
  const Longs pairs = Longs(_mm512_cvtepu8_epi64(_mm_cvtsi64_si128(static_cast<i64>(n))));
  return Words(pairs | pairs << 28) & 15u;
}
FO_INLINE Nibbles pack_nibbles(Words w) {
  return _mm_cvtsi128_si64(_mm512_cvtepi64_epi8(__m512i(Longs(w) | Longs(w) >> 28)));
}
FO_INLINE u32 largest(Words w) { return _mm512_reduce_max_epu32(__m512i(w)); }
FO_INLINE Words multiply_even(Words a, Words b) {
  return Words(_mm512_mul_epu32(__m512i(a), __m512i(b)));
}
FO_INLINE Words swap_pairs(Words w) {
  return Words(_mm512_shuffle_epi32(__m512i(w), _MM_PERM_CDAB));
}
FO_INLINE Words evens(Words a, Words b) {
  return Words(_mm512_shuffle_ps(__m512(a), __m512(b), 0x88));
}
FO_INLINE Words odds(Words a, Words b) {
  return Words(_mm512_shuffle_ps(__m512(a), __m512(b), 0xdd));
}
FO_INLINE Floats from_float16(HalfWords h) { return _mm512_cvtph_ps(__m256i(h)); }
FO_INLINE HalfWords to_float16(Floats x) {
  return HalfWords(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(FO_ISA_avx2)

FO_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
FO_INLINE Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
FO_INLINE bool any(Mask m) { return _mm256_movemask_ps(__m256(m)) != 0; }
FO_INLINE Doubles low(Floats x) { return _mm256_cvtps_pd(_mm256_castps256_ps128(x)); }
FO_INLINE Doubles high(Floats x) { return _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)); }
FO_INLINE Words extend(HalfWords h) { return Words(_mm256_cvtepu16_epi32(__m128i(h))); }
FO_INLINE HalfWords truncate(Words w) {
  const __m256i all = __m256i(w & 0xffffu);
  return HalfWords(_mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1)));
}
FO_INLINE Words extend_bytes(Octets b) {
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bit_cast<i64>(b))));
}
FO_INLINE Octets truncate_to_bytes(Words w) {
  const __m128i halves = __m128i(truncate(w & 0xffu));
  return bit_cast<Octets>(_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
}
FO_INLINE Words extend_nibbles(Nibbles n) { return n >> Words{0, 4, 8, 12, 16, 20, 24, 28} & 15u; }
FO_INLINE Nibbles pack_nibbles(Words w) {
  const __m128i pairs = _mm_maddubs_epi16(_mm_cvtsi64_si128(bit_cast<i64>(truncate_to_bytes(w))),
                                          _mm_set1_epi16(0x1001));
  return _mm_cvtsi128_si32(_mm_packus_epi16(pairs, pairs));
}
FO_INLINE u32 largest(Words w) {
  __m128i x =
      _mm_max_epu32(_mm256_castsi256_si128(__m256i(w)), _mm256_extracti128_si256(__m256i(w), 1));
  x = _mm_max_epu32(x, _mm_shuffle_epi32(x, 0x4e));
  return _mm_cvtsi128_si32(_mm_max_epu32(x, _mm_shuffle_epi32(x, 0xb1)));
}
FO_INLINE Words multiply_even(Words a, Words b) {
  return Words(_mm256_mul_epu32(__m256i(a), __m256i(b)));
}
FO_INLINE Words swap_pairs(Words w) { return Words(_mm256_shuffle_epi32(__m256i(w), 0xb1)); }
FO_INLINE Words evens(Words a, Words b) {
  return Words(_mm256_shuffle_ps(__m256(a), __m256(b), 0x88));
}
FO_INLINE Words odds(Words a, Words b) {
  return Words(_mm256_shuffle_ps(__m256(a), __m256(b), 0xdd));
}
FO_INLINE Floats from_float16(HalfWords h) { return _mm256_cvtph_ps(__m128i(h)); }
FO_INLINE HalfWords to_float16(Floats x) {
  return HalfWords(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#else

FO_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
FO_INLINE Floats sqrt(Floats x) { return vsqrtq_f32(x); }
FO_INLINE bool any(Mask m) { return vmaxvq_u32(uint32x4_t(m)) != 0; }
FO_INLINE Doubles low(Floats x) { return vcvt_f64_f32(vget_low_f32(x)); }
FO_INLINE Doubles high(Floats x) { return vcvt_high_f64_f32(x); }
FO_INLINE Words extend(HalfWords h) { return vmovl_u16(h); }
FO_INLINE HalfWords truncate(Words w) { return vmovn_u32(w); }
FO_INLINE Words extend_bytes(Octets b) { return __builtin_convertvector(b, Words); }
FO_INLINE Octets truncate_to_bytes(Words w) { return __builtin_convertvector(w, Octets); }
FO_INLINE Words extend_nibbles(Nibbles n) { return u32{n} >> Words{0, 4, 8, 12} & 15u; }
FO_INLINE Nibbles pack_nibbles(Words w) { return vaddvq_u32(w << Words{0, 4, 8, 12}); }
FO_INLINE u32 largest(Words w) { return vmaxvq_u32(w); }
FO_INLINE Words multiply_even(Words a, Words b) {
  return Words(vmull_u32(vmovn_u64(uint64x2_t(a)), vmovn_u64(uint64x2_t(b))));
}
FO_INLINE Words swap_pairs(Words w) { return vrev64q_u32(w); }
FO_INLINE Words evens(Words a, Words b) { return vuzp1q_u32(a, b); }
FO_INLINE Words odds(Words a, Words b) { return vuzp2q_u32(a, b); }
FO_INLINE Floats from_float16(HalfWords h) { return vcvt_f32_f16(vreinterpret_f16_u16(h)); }
FO_INLINE HalfWords to_float16(Floats x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }

#endif

}  // namespace isa
}  // namespace

template <class V, class T>
struct VectorMath {
  using Element = T;
  static constexpr int kLanes = sizeof(V) / sizeof(T);

  static FO_INLINE V splat(T x) { return x - V{}; }
  static FO_INLINE T lane(V x, int index) { return x[index]; }
  static FO_INLINE void set_lane(V& x, int index, T value) { x[index] = value; }
};

template <>
struct Math<Floats> : VectorMath<Floats, float> {
  using Bits = Words;
  static FO_INLINE Floats fma(Floats a, Floats b, Floats c) { return isa::fma(a, b, c); }
  static FO_INLINE Floats sqrt(Floats x) { return isa::sqrt(x); }
  static FO_INLINE u32 largest(Words bits) { return isa::largest(bits); }
  static FO_INLINE bool any(Mask mask) { return isa::any(mask); }
  static FO_INLINE Pack<Doubles, 2> widen(Floats x) { return {{isa::low(x), isa::high(x)}}; }
};

template <>
struct Math<Doubles> : VectorMath<Doubles, double> {};

template <>
struct Narrow<Floats> {
  using Halves = HalfWords;
  using Bytes = Octets;
  static FO_INLINE Words extend(Halves halves) { return isa::extend(halves); }
  static FO_INLINE Halves truncate(Words bits) { return isa::truncate(bits); }
  static FO_INLINE Words extend_bytes(Bytes bytes) { return isa::extend_bytes(bytes); }
  static FO_INLINE Bytes truncate_to_bytes(Words bits) { return isa::truncate_to_bytes(bits); }
  static FO_INLINE Words read_nibbles(const u8* from) {
    Nibbles nibbles;
    __builtin_memcpy(&nibbles, from, sizeof(nibbles));
    return isa::extend_nibbles(nibbles);
  }
  static FO_INLINE void write_nibbles(u8* to, Words codes) {
    const Nibbles nibbles = isa::pack_nibbles(codes);
    __builtin_memcpy(to, &nibbles, sizeof(nibbles));
  }
  static FO_INLINE Floats from_float16(Halves halves) { return isa::from_float16(halves); }
  static FO_INLINE Halves to_float16(Floats x) { return isa::to_float16(x); }
};

#endif

}  // namespace fo
