// Muon (Jordan et al., 2024), as torch.optim.Muon defines it. Its step is at the end of this file.
#pragma once

#include "formats/numbers.h"
#include "rules/passes.h"

namespace fo {

struct Muon : NarrowRule {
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
};

// The passes below find a direction in `state`, after the momentum.
namespace muon {

template <class Real>
using Scalars = Muon::Scalars<Real>;

inline constexpr u16 kMomentum = buffer_role(0);

// Matrix products take most of a step, so few formats need a kernel of their own.
using Variants =
    List<Fixed<DType::kFloat32>, Fixed<DType::kBFloat16, Encoding::kPlain, Rounding::kWithMaster>,
         AnyFormats<float, true>, AnyFormats<double, false>>;
using PlainVariants = List<AnyFormats<float, false>, AnyFormats<double, false>>;
using OwnersVariants = List<Fixed<DType::kBFloat16>>;

// Advances the momentum, and writes the direction.
struct Advance : OverElements<Muon, kGradient | kMomentum, kMomentum | kDirections, Variants> {
  FO_SLOTS(kOutputs, output, squares(Space::kTensor))
  FO_APPLY(const Scalars<Real>& s, V&, V g, V* state, const V*, V* out) {
    state[0] = fma(s.share, g - state[0], state[0]);
    out[0] = state[1] = s.nesterov ? fma(s.share, g - state[0], state[0]) : state[0];
  }
};

// Arranges that the direction is divided by max(norm, eps), whatever their size.
struct FindDivisor : OverTensor<Muon> {
  FO_SLOTS(kInputs, input, squares(Space::kTensor))
  template <class Real>
  static FO_INLINE void apply(Scalars<Real>& s, const double* in, double*) {
    const double norm = sqrt(in[0]);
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
    // Rounded as torch rounds it: the iteration would magnify a difference in its input.
    if (!s.is_float16) s.divisor = from_bfloat16<float>(to_bfloat16(s.divisor));
  }
};

struct Normalize : OverElements<Muon, kDirections, kUnitDirections, PlainVariants> {
  FO_APPLY(const Scalars<Real>& s, V&, V, V* state, const V*, V*) {
    state[1] = Real{s.factor} * state[1] / Real{s.divisor};
  }
};

struct Move : OverElements<Muon, kOrthogonalDirections | kWeights, kWeights, Variants> {
  FO_APPLY(const Scalars<Real>& s, V& p, V, V* state, const V*, V*) {
    p -= add_decay(s.rate * state[1], s.decay, p);
  }
};

// For an owner, a whole direction that other ranks have sent takes the place of the weights.
struct Receive : OverElements<Muon, kWeights, kDirections, OwnersVariants> {
  FO_SLOTS(kOutputs, output, squares(Space::kTensor))
  FO_APPLY(const Scalars<Real>&, V& p, V, V* state, const V*, V* out) { out[0] = state[1] = p; }
};

// With a learning rate of 1, this multiplies by the gain of the matrix's shape.
struct Return : OverElements<Muon, kOrthogonalDirections, kWeights, OwnersVariants> {
  FO_APPLY(const Scalars<Real>& s, V& p, V, V* state, const V*, V*) { p = state[1] * s.rate; }
};

// The step. Each wave of matrices goes through all of it before the next (engine/waves.h), and the
// products of engine/newton_schulz.h come before the pass that reads orthogonal directions.
using Stages = StagesOf<Muon, Advance, AtTheOwner<FindDivisor, Normalize>, Move>;

// A matrix that lies on several ranks, or that has replicas, leaves after Advance for the one rank
// that owns it (_sharding/owners.py). That rank runs these stages, and sends the result back for
// Move. A matrix that is not one run of memory is copied together, and is owned by its own rank.
using OwnersStages = StagesOf<Muon, Receive, FindDivisor, Normalize, Return>;

}  // namespace muon

}  // namespace fo
