// Adagrad (Duchi, Hazan and Singer, 2011), as torch.optim.Adagrad defines it.
#pragma once

#include "rules/rule.h"

namespace fo {

struct Adagrad {
  enum Option { kLrDecay = kFirstOwnOption, kWeightDecay, kEps, kInitialSum };

  static constexpr int kStates = 1;
  static constexpr bool kMeasures = false;
  static FO_INLINE constexpr bool is_signed(int) { return false; }

  template <class Real>
  struct Scalars {
    Real rate, decay, eps;
  };

  template <class Real>
  static FO_INLINE Scalars<Real> derive(const double* option, u64 step) {
    Scalars<Real> s;
    s.rate = option[kLr] / (1 + static_cast<double>(step - 1) * option[kLrDecay]);
    s.decay = option[kWeightDecay];
    s.eps = option[kEps];
    return s;
  }

  template <class V, class Real>
  static FO_INLINE void apply(const Scalars<Real>& s, V& p, V g, V* state) {
    g = add_decay(g, s.decay, p);
    state[0] = fma(g, g, state[0]);
    p = fma(-s.rate, g / (sqrt(state[0]) + s.eps), p);
  }
};

}  // namespace fo
