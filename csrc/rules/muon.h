// Muon (Jordan et al., 2024), as torch.optim.Muon defines it: its options and scalars. Its
// arithmetic is in passes/muon.h and engine/newton_schulz.h.
#pragma once

#include "rules/rule.h"

namespace fo {

struct Muon {
  enum Option {
    kMomentum = kFirstOwnOption,
    kWeightDecay,
    kNesterov,
    kEps,
    kA,
    kB,
    kC,
    kRounds,
    kAdjustment,
    kGain,  // not the group's: what kAdjustment makes of a matrix's shape
  };
  enum Adjustment { kOriginal, kMatchAdamW };

  static constexpr int kStates = 1;
  static FO_INLINE constexpr bool is_signed(int) { return true; }

  template <class Real>
  struct Scalars {
    Real share, rate, decay, eps;
    bool nesterov;
  };

  static FO_INLINE double gain(double adjustment, double rows, double columns) {
    if (adjustment == kMatchAdamW) return 0.2 * sqrt(maximum(rows, columns));
    return rows > columns ? sqrt(rows / columns) : 1;
  }

  template <class Real>
  static FO_INLINE Scalars<Real> derive(const double* option, u64) {
    Scalars<Real> s;
    s.share = 1 - option[kMomentum];
    s.rate = option[kLr] * option[kGain];
    s.decay = option[kLr] * option[kWeightDecay];
    s.eps = option[kEps];
    s.nesterov = option[kNesterov] != 0;
    return s;
  }
};

}  // namespace fo
