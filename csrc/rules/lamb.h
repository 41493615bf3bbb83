// LAMB (You et al., 2020), in apex's form: Adam's change, scaled per tensor by |p| / |change|.
// DeepSpeed's form clamps that ratio, and corrects for bias in the rate, not in the moments.
#pragma once

#include "rules/adam.h"

namespace fo {

struct Lamb {
  enum Option {
    kGradAveraging = Moments::kOptions,
    kAlwaysAdapt,
    kIsDeepSpeeds,
    kEpsInsideRoot,
    kMinRatio,
    kMaxRatio,
  };

  static constexpr int kStates = 2;
  static constexpr bool kMeasures = true;
  static FO_INLINE constexpr bool is_signed(int k) { return k == 0; }

  template <class Real>
  struct Scalars {
    Moments::Scalars<Real> moments;
    Real lr, eps_inside, min_ratio, max_ratio;
    bool adapts;
  };

  template <class Real>
  static FO_INLINE Scalars<Real> derive(const double* option, u64 step) {
    Scalars<Real> s;
    s.moments = Moments::derive<Real>(option, step, 1.0);
    if (option[kGradAveraging] == 0) s.moments.share1 = 1;
    s.lr = option[kLr];
    s.eps_inside = s.min_ratio = 0;
    s.max_ratio = infinity();
    s.adapts = option[kAlwaysAdapt] != 0 || option[Moments::kWeightDecay] != 0;
    if (option[kIsDeepSpeeds] == 0) return s;

    s.lr *= s.moments.rate / s.moments.inverse_root_correction2;
    s.moments.rate = s.moments.inverse_root_correction2 = 1;
    if (option[kEpsInsideRoot] != 0) {
      s.eps_inside = s.moments.eps;
      s.moments.eps = 0;
    }
    s.min_ratio = option[kMinRatio];
    s.max_ratio = option[kMaxRatio];
    s.adapts = true;
    return s;
  }

  // Advances the state, and returns the change whose norm adapt() is given.
  template <class V, class Real>
  static FO_INLINE V measure(const Scalars<Real>& s, V p, V g, V* state) {
    Moments::advance(s.moments, p, g, state[0], state[1]);
    return change(s, p, state);
  }

  // Folds the trust ratio into the learning rate, and returns it.
  template <class Real>
  static FO_INLINE double adapt(Scalars<Real>& s, double param_norm, double change_norm) {
    if (!s.adapts || param_norm == 0 || change_norm == 0 || param_norm == infinity()) return 1;
    const double ratio =
        minimum<double>(maximum<double>(param_norm / change_norm, s.min_ratio), s.max_ratio);
    s.lr = s.lr * ratio;
    return ratio;
  }

  // Computing the change again moves fewer bytes than storing it, and leaves the gradient alone.
  template <class V, class Real>
  static FO_INLINE void apply(const Scalars<Real>& s, V& p, V, V* state) {
    p = fma(-s.lr, change(s, p, state), p);
  }

 private:
  template <class V, class Real>
  static FO_INLINE V change(const Scalars<Real>& s, V p, const V* state) {
    return Moments::change(s.moments, p, state[0], state[1] + s.eps_inside);
  }
};

}  // namespace fo
