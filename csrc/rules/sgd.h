// Stochastic gradient descent, as torch.optim.SGD defines it.
#pragma once

#include "rules/rule.h"

namespace fo {

struct SgdOptions {
  enum Option {
    kMomentum = kFirstOwnOption,
    kDampening,
    kWeightDecay,
    kNesterov,
    kDecayAfterMomentum
  };
};

template <bool kHasBuffer>
struct Sgd : SgdOptions, NarrowRule {
  static constexpr int kStates = kHasBuffer ? 1 : 0;
  static FO_INLINE constexpr bool is_signed(int) { return true; }

  template <class Real>
  struct Scalars {
    Real lr, momentum, share, decay_before, decay_after;
    bool restarts, nesterov;
  };

  template <class Real>
  static FO_INLINE Scalars<Real> derive(const double* option, u64 step) {
    const bool after = option[kDecayAfterMomentum] != 0;
    Scalars<Real> s;
    s.lr = option[kLr];
    s.momentum = option[kMomentum];
    s.share = 1 - option[kDampening];
    s.decay_before = after ? 0 : option[kWeightDecay];
    s.decay_after = after ? option[kWeightDecay] : 0;
    s.restarts = step == 1 || option[kMomentum] == 0;
    s.nesterov = option[kNesterov] != 0;
    return s;
  }

  template <class V, class Real>
  static FO_INLINE void apply(const Scalars<Real>& s, V& p, V g, V* state) {
    g = add_penalty(g, s.decay_before, p);
    if constexpr (kHasBuffer) {
      state[0] = s.restarts ? g : fma(s.share, g, s.momentum * state[0]);
      g = s.nesterov ? fma(s.momentum, state[0], g) : state[0];
    }
    p = fma(-s.lr, add_decay(g, s.decay_after, p), p);
  }
};

}  // namespace fo
