// The functions that traced rules are written in, for any value type. They follow torch's, and
// python/fused_optim/_jit/operations.py builds the rest from them. Truth is 1 and falsehood 0.
#pragma once

#include "core/math.h"

namespace fo::fn {

using fo::maximum;
using fo::minimum;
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

FO_EACH_LANE(acos, acos)
FO_EACH_LANE(acosh, acosh)
FO_EACH_LANE(asin, asin)
FO_EACH_LANE(asinh, asinh)
FO_EACH_LANE(atan, atan)
FO_EACH_LANE(atan2, atan2)
FO_EACH_LANE(atanh, atanh)
FO_EACH_LANE(ceil, ceil)
FO_EACH_LANE(copysign, copysign)
FO_EACH_LANE(cos, cos)
FO_EACH_LANE(cosh, cosh)
FO_EACH_LANE(erf, erf)
FO_EACH_LANE(erfc, erfc)
FO_EACH_LANE(exp, exp)
FO_EACH_LANE(exp2, exp2)
FO_EACH_LANE(expm1, expm1)
FO_EACH_LANE(floor, floor)
FO_EACH_LANE(fmax, fmax)
FO_EACH_LANE(fmin, fmin)
FO_EACH_LANE(fmod, fmod)
FO_EACH_LANE(hypot, hypot)
FO_EACH_LANE(log, log)
FO_EACH_LANE(log10, log10)
FO_EACH_LANE(log1p, log1p)
FO_EACH_LANE(log2, log2)
FO_EACH_LANE(pow, pow)
FO_EACH_LANE(round, rint)
FO_EACH_LANE(sin, sin)
FO_EACH_LANE(sinh, sinh)
FO_EACH_LANE(tan, tan)
FO_EACH_LANE(tanh, tanh)
FO_EACH_LANE(trunc, trunc)

#undef FO_OPERATOR
#undef FO_EACH_LANE

// For a tensor's scalars. Whole exponents, as in a bias correction, give every device's bits alike.
FO_INLINE double scalar_pow(double base, double exponent) {
  const bool is_whole = exponent >= 0 && exponent < 0x1p53 && exponent == floor(exponent);
  return is_whole ? integer_power(base, static_cast<u64>(exponent)) : pow(base, exponent);
}

}  // namespace fo::fn
