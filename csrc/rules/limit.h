// Keeping 4-bit moments within what Adam's recurrences allow.
//
// A small first moment may be rounded up to its block's coarse grid while its second moment stays
// small. Left so, it would move its weight by tens of times the learning rate.
#pragma once

#include "core/math.h"

namespace fo {

// The most that |m| / sqrt(v) can be after that many steps, by the Cauchy-Schwarz inequality, if v
// has then been rounded down to half. It is NaN or infinite where there is no limit.
FO_INLINE double most_moment_ratio(double beta1, double beta2, double step) {
  const double q = beta1 * beta1 / beta2;
  const double series = q == 1 ? step : (1 - integer_power(q, static_cast<u64>(step))) / (1 - q);
  return (1 - beta1) * sqrt(2 * series / (1 - beta2));
}

template <class V, class Real>
FO_INLINE void limit_first_moment(Real most_ratio, V& m, V v) {
  using Bits = typename Math<V>::Bits;
  // Halving the bits of v gives its root, or at most 6% more.
  const V most = most_ratio * bit_cast<V>((bit_cast<Bits>(v) >> 1) + 0x1fc00000u);
  const V limited = bit_cast<V>(bit_cast<Bits>(most) | (bit_cast<Bits>(m) & 0x80000000u));
  // A comparison on each side of zero would become a branch on a GPU.
  m = bit_cast<V>(bit_cast<Bits>(m) & 0x7fffffffu) > most ? limited : m;
}

// Follows each load of a rule's first two buffers from 4 bits. This overload is for the rules in
// which they are not Adam's moments.
template <class Scalars, class V>
FO_INLINE void limit_moments(const Scalars&, V&, V) {}

}  // namespace fo
