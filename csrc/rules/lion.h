// Lion (Chen et al., 2023).
#pragma once

#include "rules/rule.h"

namespace fo {

struct Lion : NarrowRule {
  enum Option { kBeta1 = kFirstOwnOption, kBeta2, kWeightDecay };

  static constexpr int kStates = 1;
  static FO_INLINE constexpr bool is_signed(int) { return true; }

  template <class Real>
  struct Scalars {
    Real lr, decay, beta1, share1, beta2, share2;
  };

  template <class Real>
  static FO_INLINE Scalars<Real> derive(const double* option, u64) {
    Scalars<Real> s;
    s.lr = option[kLr];
    s.decay = option[kLr] * option[kWeightDecay];
    s.beta1 = option[kBeta1];
    s.share1 = 1 - option[kBeta1];
    s.beta2 = option[kBeta2];
    s.share2 = 1 - option[kBeta2];
    return s;
  }

  // Unfused, so that a sign near zero falls as it does when the rule is written in torch.
  template <class V, class Real>
  static FO_INLINE void apply(const Scalars<Real>& s, V& p, V g, V* state) {
    const V mean = s.beta1 * state[0] + s.share1 * g;
    // mean - mean is 0, or NaN for a mean that is not finite, which its sign would hide for good.
    p -= add_decay(s.lr * (sign(mean) + (mean - mean)), s.decay, p);
    state[0] = s.beta2 * state[0] + s.share2 * g;
  }
};

}  // namespace fo
