// The functions that traced rules are written in, for any value type. They follow torch's, and
// python/fused_optim/_jit/operations.py builds the rest from them. Truth is 1 and falsehood 0.
#pragma once

#include "formats/numbers.h"
#include "rules/limit.h"

namespace fo::fn {

using fo::maximum;
using fo::minimum;
using fo::most_moment_ratio;
using fo::sign;
using fo::sqrt;

template <class V>
FO_INLINE V one() {
  return splat<V>(typename Math<V>::Element{1});
}

// The largest finite number of x's type.
template <class V>
FO_INLINE V largest(V) {
  using Element = typename Math<V>::Element;
  return splat<V>(
      static_cast<Element>(kSame<Element, float> ? 0x1.fffffep127 : 0x1.fffffffffffffp1023));
}

template <class V>
FO_INLINE V neg(V x) {
  return -x;
}

template <class V>
FO_INLINE V abs(V x) {
  return x == V{} ? V{} : fo::abs(x);
}

// The nearest number that bfloat16 has. As in torch, a double goes by way of float.
template <class V>
FO_INLINE V bfloat16(V x) {
  if constexpr (kSame<typename Math<V>::Element, float>) {
    return from_bfloat16<V>(to_bfloat16(x));
  } else {
    for (int i = 0; i < Math<V>::kLanes; ++i) {
      Math<V>::set_lane(x, i, bfloat16(static_cast<float>(Math<V>::lane(x, i))));
    }
    return x;
  }
}

template <class V>
FO_INLINE V where(V condition, V a, V b) {
  return condition != V{} ? a : b;
}

#define FO_OPERATOR(name, result) \
  template <class V>              \
  FO_INLINE V name(V a, V b) {    \
    return result;                \
  }

FO_OPERATOR(add, a + b)
FO_OPERATOR(sub, a - b)
FO_OPERATOR(mul, (a * b))
FO_OPERATOR(div, a / b)
FO_OPERATOR(lt, a < b ? one<V>() : V{})
FO_OPERATOR(le, a <= b ? one<V>() : V{})
FO_OPERATOR(eq, a == b ? one<V>() : V{})
FO_OPERATOR(ne, a != b ? one<V>() : V{})

// The device's own maths library, a lane at a time.
#define FO_EACH_LANE(name, library_name)                                                     \
  template <class V, class... More>                                                          \
  FO_INLINE V name(V x, More... more) {                                                      \
    for (int i = 0; i < Math<V>::kLanes; ++i) {                                              \
      const auto first = Math<V>::lane(x, i);                                                \
      if constexpr (sizeof(first) == sizeof(float)) {                                        \
        Math<V>::set_lane(x, i, FO_LIBM(library_name##f)(first, Math<V>::lane(more, i)...)); \
      } else {                                                                               \
        Math<V>::set_lane(x, i, FO_LIBM(library_name)(first, Math<V>::lane(more, i)...));    \
      }                                                                                      \
    }                                                                                        \
    return x;                                                                                \
  }

// By their number of arguments.
// clang-format off
#define FO_LIBRARY_FUNCTIONS(ONE, TWO)                                                      \
  ONE(acos) ONE(acosh) ONE(asin) ONE(asinh) ONE(atan) ONE(atanh) ONE(ceil) ONE(cos)         \
  ONE(cosh) ONE(erf) ONE(erfc) ONE(exp) ONE(exp2) ONE(expm1) ONE(floor) ONE(log) ONE(log10) \
  ONE(log1p) ONE(log2) ONE(sin) ONE(sinh) ONE(tan) ONE(tanh) ONE(trunc) TWO(atan2)          \
  TWO(copysign) TWO(fmax) TWO(fmin) TWO(fmod) TWO(hypot) TWO(pow)
// clang-format on

#define FO_BY_ITS_NAME(name) FO_EACH_LANE(name, name)
FO_LIBRARY_FUNCTIONS(FO_BY_ITS_NAME, FO_BY_ITS_NAME)
FO_EACH_LANE(round, rint)

#undef FO_BY_ITS_NAME
#undef FO_OPERATOR
#undef FO_EACH_LANE

// For a tensor's scalars. Whole exponents, as in a bias correction, give every device's bits alike.
FO_INLINE double scalar_pow(double base, double exponent) {
  const bool is_whole = exponent >= 0 && exponent < 0x1p53 && exponent == floor(exponent);
  return is_whole ? integer_power(base, static_cast<u64>(exponent)) : pow(base, exponent);
}

}  // namespace fo::fn
