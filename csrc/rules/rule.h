// The contract of an optimizer's rule. A rule is a struct with:
//
//   enum Option               its hyperparameters, numbered from kFirstOwnOption
//   kStates                   how many buffers a parameter has
//   is_signed(k)              whether buffer k can hold negative values
//   encoding_of(k, wanted)    how buffer k is stored; NarrowRule always gives the group's choice
//   Scalars<Real>             what is the same for all elements of a tensor in one step
//   derive<Real>(option, t)   computes them, in double, for step count t (1 on the first step)
//
// Its arithmetic is a list of passes: see rules/passes.h.
// If its first two buffers are Adam's moments, it overloads limit_moments (rules/limit.h).
#pragma once

#include "core/math.h"
#include "core/operands.h"

namespace fo {

// kSeed's Number holds a 64-bit integer in place of a double.
enum CommonOption { kLr, kMaximize, kSeed, kEmaDecay, kFirstOwnOption };

struct NarrowRule {
  static FO_INLINE constexpr Encoding encoding_of(int, Encoding wanted) { return wanted; }
};

// A gradient with the L2 penalty added. Where the penalty is off, skipping the product keeps an
// infinite weight from making NaN.
template <class V, class Real>
FO_INLINE V add_penalty(V g, Real penalty, V p) {
  return penalty != 0 ? fma(penalty, p, g) : g;
}

// A change of the weights with decoupled decay added. An infinite weight, as in a mask, is not
// decayed: it would become inf - inf, where multiplying it by 1 - decay leaves it as it is.
template <class V, class Real>
FO_INLINE V add_decay(V change, Real decay, V p) {
  return decay != 0 ? (is_finite(p) ? fma(decay, p, change) : change) : change;
}

// Cautious decay (Chen et al., 2025) leaves out each weight that the update pulls away from zero.
template <class V, class Real>
FO_INLINE V add_cautious_decay(V change, Real decay, V p, V direction) {
  return direction * p >= 0 ? add_decay(change, decay, p) : change;
}

}  // namespace fo
