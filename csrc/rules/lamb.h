// LAMB (You et al., 2020), in apex's form: Adam's change, scaled per tensor by |p| / |change|.
#pragma once

#include "rules/adam.h"

namespace fo {

struct Lamb {
  enum Option { kGradAveraging = Moments::kOptions, kAlwaysAdapt };

  static constexpr int kStates = 2;
  static constexpr bool kMeasures = true;
  static FO_INLINE constexpr bool is_signed(int k) { return k == 0; }

  template <class Real>
  struct Scalars {
    Moments::Scalars<Real> moments;
    Real lr;
    bool adapts;
  };

  template <class Real>
  static FO_INLINE Scalars<Real> derive(const double* option, u64 step) {
    Scalars<Real> s;
    s.moments = Moments::derive<Real>(option, step, 1.0);
    if (option[kGradAveraging] == 0) s.moments.share1 = 1;
    s.lr = option[kLr];
    s.adapts = option[kAlwaysAdapt] != 0 || option[Moments::kWeightDecay] != 0;
    return s;
  }

  // Advances the state, and returns the change whose norm adapt() is given.
  template <class V, class Real>
  static FO_INLINE V measure(const Scalars<Real>& s, V p, V g, V* state) {
    Moments::advance(s.moments, p, g, state[0], state[1]);
    return Moments::change(s.moments, p, state[0], state[1]);
  }

  // Folds the trust ratio into the learning rate, and returns it.
  template <class Real>
  static FO_INLINE double adapt(Scalars<Real>& s, double param_norm, double change_norm) {
    const bool adapts = s.adapts && param_norm != 0 && change_norm != 0;
    const double ratio = adapts ? param_norm / change_norm : 1;
    s.lr = s.lr * ratio;
    return ratio;
  }

  // Computing the change again moves fewer bytes than storing it, and leaves the gradient alone.
  template <class V, class Real>
  static FO_INLINE void apply(const Scalars<Real>& s, V& p, V, V* state) {
    p = fma(-s.lr, Moments::change(s.moments, p, state[0], state[1]), p);
  }
};

}  // namespace fo
