// Adagrad (Duchi, Hazan and Singer, 2011), as torch.optim.Adagrad defines it. apex's form may
// decouple the decay.
#pragma once

#include "rules/rule.h"

namespace fo {

struct Adagrad : NarrowRule {
  enum Option { kLrDecay = kFirstOwnOption, kWeightDecay, kEps, kInitialSum, kDecoupled };

  static constexpr int kStates = 1;
  static FO_INLINE constexpr bool is_signed(int) { return false; }

  template <class Real>
  struct Scalars {
    Real rate, l2, decay, eps;
  };

  template <class Real>
  static FO_INLINE Scalars<Real> derive(const double* option, u64 step) {
    Scalars<Real> s;
    s.rate = option[kLr] / (1 + static_cast<double>(step - 1) * option[kLrDecay]);
    s.l2 = option[kDecoupled] != 0 ? 0 : option[kWeightDecay];
    s.decay = option[kDecoupled] != 0 ? option[kWeightDecay] : 0;
    s.eps = option[kEps];
    return s;
  }

  template <class V, class Real>
  static FO_INLINE void apply(const Scalars<Real>& s, V& p, V g, V* state) {
    g = add_penalty(g, s.l2, p);
    state[0] = fma(g, g, state[0]);
    p = fma(-s.rate, add_decay(g / (sqrt(state[0]) + s.eps), s.decay, p), p);
  }
};

}  // namespace fo
