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
    kAdjustment,
    // The rest are not the group's, but follow from a matrix's shape.
    kGain,       // what kAdjustment makes of it
    kIsFloat16,  // whether the iteration works in float16
    kScale,      // what the iteration's input and output are multiplied by
  };
  enum Adjustment { kOriginal, kMatchAdamW, kSpectralUnclamped };

  static constexpr int kStates = 1;
  static FO_INLINE constexpr bool is_signed(int) { return true; }

  template <class Real>
  struct Scalars {
    Real share, rate, decay, eps;
    // The direction is normalised as direction * factor / divisor. Its norm decides both.
    float scale, factor, divisor;
    bool nesterov, is_float16;
  };

  static FO_INLINE double gain(double adjustment, double rows, double columns) {
    if (adjustment == kMatchAdamW) return 0.2 * sqrt(maximum(rows, columns));
    return rows > columns || adjustment == kSpectralUnclamped ? sqrt(rows / columns) : 1;
  }

  template <class Real>
  static FO_INLINE Scalars<Real> derive(const double* option, u64) {
    Scalars<Real> s{};
    s.share = 1 - option[kMomentum];
    s.rate = option[kLr] * option[kGain] / option[kScale];
    s.decay = option[kLr] * option[kWeightDecay];
    s.eps = option[kEps];
    s.scale = option[kScale];
    s.is_float16 = option[kIsFloat16] != 0;
    s.nesterov = option[kNesterov] != 0;
    return s;
  }

  // Arranges that the direction is divided by max(norm, eps), whatever their size.
  template <class Real>
  static FO_INLINE void adapt(Scalars<Real>& s, double norm) {
    double divisor = maximum<double>(norm, s.eps);
    if (divisor == 0) divisor = 1;
    // A direction far below eps would vanish in float16. The iteration is linear down there, so it
    // is given a larger one, and the rate makes up for that.
    constexpr double kLeastNorm = 0x1p-14;
    if (s.is_float16 && norm > 0 && norm < kLeastNorm * divisor) {
      s.rate *= norm / (kLeastNorm * divisor);
      divisor = norm / kLeastNorm;
    }
    s.factor = divisor > 0x1p64 ? 0x1p-64f : divisor < 0x1p-64 ? 0x1p64f : 1;
    s.divisor = static_cast<float>(divisor * s.factor) / s.scale;
  }
};

}  // namespace fo
