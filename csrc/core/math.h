// Arithmetic beyond the operators, for any value type: float, double or a CPU vector.
#pragma once

#include "core/portable.h"

namespace fo {

// Specialised for float and double here, and for vectors in cpu/vector.h.
template <class V>
struct Math;

template <class T>
struct ScalarMath {
  using Element = T;
  static constexpr int kLanes = 1;

  static FO_INLINE T splat(T x) { return x; }
  static FO_INLINE bool any(bool condition) { return condition; }
  static FO_INLINE T lane(T x, int) { return x; }
  static FO_INLINE void set_lane(T& x, int, T value) { x = value; }
};

#if defined(FO_ON_GPU)
#define FO_LIBM(name) ::name
#else
#define FO_LIBM(name) __builtin_##name
#endif

template <>
struct Math<float> : ScalarMath<float> {
  using Bits = u32;
  static FO_INLINE u32 largest(u32 bits) { return bits; }
  static FO_INLINE float fma(float a, float b, float c) { return FO_LIBM(fmaf)(a, b, c); }
  static FO_INLINE float sqrt(float x) { return FO_LIBM(sqrtf)(x); }
};

template <>
struct Math<double> : ScalarMath<double> {
  using Bits = u32;  // never used: only float has narrower formats
  static FO_INLINE double fma(double a, double b, double c) { return FO_LIBM(fma)(a, b, c); }
  static FO_INLINE double sqrt(double x) { return FO_LIBM(sqrt)(x); }
  static FO_INLINE double pow(double x, double y) { return FO_LIBM(pow)(x, y); }
};

template <class V, class T>
FO_INLINE V splat(T x) {
  if constexpr (kSame<T, V>) {
    return x;
  } else {
    return Math<V>::splat(x);
  }
}

// a * b + c with one rounding. `a` and `c` may be scalars.
template <class A, class V, class C>
FO_INLINE V fma(A a, V b, C c) {
  return Math<V>::fma(splat<V>(a), b, splat<V>(c));
}

template <class V>
FO_INLINE V sqrt(V x) {
  return Math<V>::sqrt(x);
}

template <class V>
FO_INLINE V abs(V x) {
  return x < V{} ? -x : x;
}

// As in torch, a NaN on either side is the result.
template <class V>
FO_INLINE V maximum(V a, V b) {
  return a != a ? a : a > b ? a : b;
}

template <class V>
FO_INLINE V minimum(V a, V b) {
  return a != a ? a : a < b ? a : b;
}

// As in torch, 0 for NaN.
template <class V>
FO_INLINE V sign(V x) {
  const V one = splat<V>(typename Math<V>::Element{1});
  return x > V{} ? one : x < V{} ? -one : V{};
}

// A condition for each lane.
template <class V>
FO_INLINE auto is_finite(V x) {
  return x - x == V{};
}

// One instruction on a GPU.
FO_INLINE bool is_finite(float x) { return FO_LIBM(fabsf)(x) <= 0x1.fffffep127f; }

template <class V>
FO_INLINE bool any_nonfinite(V x) {
  return Math<V>::any(x - x != V{});
}

FO_INLINE double infinity() { return bit_cast<double>(0x7ffull << 52); }

FO_INLINE int bit_length(u32 x) {
#if defined(FO_ON_GPU)
  return 32 - __clz(x);
#else
  return x == 0 ? 0 : 32 - __builtin_clz(x);
#endif
}

// By squaring, because pow() rounds differently from one device to the next.
FO_INLINE double integer_power(double base, u64 exponent) {
  double result = 1;
  for (; exponent != 0; exponent >>= 1) {
    if (exponent & 1) result *= base;
    base *= base;
  }
  return result;
}

}  // namespace fo
