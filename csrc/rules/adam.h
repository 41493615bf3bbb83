// Adam (Kingma and Ba, 2015), with decoupled decay (Loshchilov and Hutter, 2019) and AMSGrad
// (Reddi, Kale and Kumar, 2018).
#pragma once

#include "formats/numbers.h"
#include "rules/limit.h"
#include "rules/passes.h"

namespace fo {

// The two running means and their quotient, which LAMB shares.
struct Moments {
  enum Option {
    kBeta1 = kFirstOwnOption,
    kBeta2,
    kEps,
    kWeightDecay,
    kDecoupled,
    kBiasCorrection,
    kOptions
  };

  template <class Real>
  struct Scalars {
    Real l2, beta1, share1, beta2, share2, eps;
    Real inverse_root_correction2;
    Real rate;        // gain / (1 - beta1^t)
    Real decay;       // gain * weight_decay, if decoupled
    Real most_ratio;  // of rules/limit.h
  };

  template <class Real>
  static FO_INLINE Scalars<Real> derive(const double* option, u64 step, double gain) {
    const bool corrects = option[kBiasCorrection] != 0;
    const double correction1 = corrects ? 1 - integer_power(option[kBeta1], step) : 1;
    const double correction2 = corrects ? 1 - integer_power(option[kBeta2], step) : 1;
    const bool decoupled = option[kDecoupled] != 0;
    Scalars<Real> s;
    s.l2 = decoupled ? 0 : option[kWeightDecay];
    s.beta1 = option[kBeta1];
    s.share1 = 1 - option[kBeta1];
    s.beta2 = option[kBeta2];
    s.share2 = 1 - option[kBeta2];
    s.eps = option[kEps];
    s.inverse_root_correction2 = 1 / sqrt(correction2);
    s.rate = gain / correction1;
    s.decay = decoupled ? gain * option[kWeightDecay] : 0;
    s.most_ratio = most_moment_ratio(option[kBeta1], option[kBeta2], step);
    return s;
  }

  template <class V, class Real>
  static FO_INLINE void advance(const Scalars<Real>& s, V p, V g, V& m, V& v) {
    g = add_penalty(g, s.l2, p);
    m = fma(s.share1, g, s.beta1 * m);
    v = fma(s.share2 * g, g, s.beta2 * v);
  }

  // The decay joins the change here, since 1 - lr * weight_decay can round to 1.
  template <bool kIsCautious = false, class V, class Real>
  static FO_INLINE V change(const Scalars<Real>& s, V p, V m, V v) {
    const V direction = m / fma(s.inverse_root_correction2, sqrt(v), s.eps);
    if constexpr (kIsCautious) return add_cautious_decay(s.rate * direction, s.decay, p, direction);
    return add_decay(s.rate * direction, s.decay, p);
  }
};

template <class Real, class V>
FO_INLINE void limit_moments(const Moments::Scalars<Real>& s, V& m, V v) {
  limit_first_moment(s.most_ratio, m, v);
}

template <bool kAmsgrad, bool kIsCautious = false>
struct Adam : NarrowRule {
  static constexpr int kStates = kAmsgrad ? 3 : 2;
  static FO_INLINE constexpr bool is_signed(int k) { return k == 0; }

  template <class Real>
  using Scalars = Moments::Scalars<Real>;

  template <class Real>
  static FO_INLINE Scalars<Real> derive(const double* option, u64 step) {
    return Moments::derive<Real>(option, step, option[kLr]);
  }

  static FO_INLINE bool state_ignores_weights(const Options& options) {
    return read(options[Moments::kDecoupled]) != 0 || read(options[Moments::kWeightDecay]) == 0;
  }

  template <class V, class Real>
  static FO_INLINE void apply(const Scalars<Real>& s, V& p, V g, V* state) {
    Moments::advance(s, p, g, state[0], state[1]);
    if constexpr (kAmsgrad) state[2] = maximum(state[2], state[1]);
    p -= Moments::change<kIsCautious>(s, p, state[0], state[kStates - 1]);
  }
};

// Cautious decay has kernels of its own, so that it costs the others nothing.
template <bool kAmsgrad>
using CautiousAdamStages =
    ElementWise<Adam<kAmsgrad, true>, Choose<kAmsgrad, FewVariants, CommonVariants>>;

}  // namespace fo
