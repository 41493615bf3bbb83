// LAMB (You et al., 2020), in apex's form: Adam's change, scaled per tensor by |p| / |change|.
// DeepSpeed's form clamps that ratio, and corrects for bias in the rate, not in the moments.
#pragma once

#include "rules/adam.h"
#include "rules/passes.h"

namespace fo {

struct Lamb : NarrowRule {
  enum Option {
    kGradAveraging = Moments::kOptions,
    kAlwaysAdapt,
    kIsDeepSpeeds,
    kEpsInsideRoot,
    kMinRatio,
    kMaxRatio,
  };

  static constexpr int kStates = 2;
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
    if (option[kGradAveraging] == 0) {
      s.moments.most_ratio /= s.moments.share1;
      s.moments.share1 = 1;
    }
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
};

template <class Real, class V>
FO_INLINE void limit_moments(const Lamb::Scalars<Real>& s, V& m, V v) {
  limit_moments(s.moments, m, v);
}

namespace lamb {

template <class Real>
using Scalars = Lamb::Scalars<Real>;

inline constexpr u16 kMoments = buffer_roles(Lamb::kStates);

// Not a sum, but FusedLAMB.trust_ratios finds it among them.
inline constexpr int kRatio = 2;

template <class V, class Real>
FO_INLINE V change(const Scalars<Real>& s, V p, const V* state) {
  return Moments::change(s.moments, p, state[0], state[1] + s.eps_inside);
}

struct Advance : OverElements<Lamb, kGradient | kWeights | kMoments, kMoments, StepVariants> {
  FO_SLOTS(kOutputs, output, squares(Space::kTensor, 0), squares(Space::kTensor, 1))
  FO_APPLY(const Scalars<Real>& s, V& p, V g, V* state, const V*, V* out) {
    Moments::advance(s.moments, p, g, state[0], state[1]);
    out[0] = p;
    out[1] = change(s, p, state);
  }
};

// Folds the trust ratio into the learning rate.
struct Adapt : OverTensor<Lamb> {
  FO_SLOTS(kInputs, input, squares(Space::kTensor, 0), squares(Space::kTensor, 1))
  FO_SLOTS(kOutputs, output, Slot{Slot::kSum, Space::kTensor, kRatio})
  template <class Real>
  static FO_INLINE void apply(Scalars<Real>& s, const double* in, double* out) {
    const double param_norm = sqrt(in[0]), change_norm = sqrt(in[1]);
    const bool adapts = s.adapts && param_norm != 0 && change_norm != 0 && param_norm != infinity();
    const double ratio = maximum<double>(param_norm / change_norm, s.min_ratio);
    out[0] = adapts ? minimum<double>(ratio, s.max_ratio) : 1;
    s.lr = s.lr * out[0];
  }
};

// Computing the change again moves fewer bytes than storing it, and leaves the gradient alone.
struct Move : OverElements<Lamb, kWeights | kMoments, kWeights, StepVariants> {
  FO_APPLY(const Scalars<Real>& s, V& p, V, V* state, const V*, V*) {
    p = fma(-s.lr, change(s, p, state), p);
  }
};

using Stages = StagesOf<Lamb, Advance, AddOverRanks, Adapt, Move>;

}  // namespace lamb

}  // namespace fo
