// Muon (Jordan et al., 2024), as torch.optim.Muon defines it, and NorMuon (Li et al., 2025), as
// dion does. Their steps are at the end of this file.
#pragma once

#include "rules/iteration.h"

namespace fo {

struct Muon {
  enum Option { kMomentum = Iteration::kOptions, kWeightDecay, kNesterov, kBeta2, kIsCautious };
  enum Buffer { kMomentumBuffer, kRowVariance, kStates };

  static FO_INLINE constexpr bool is_signed(int k) { return k == kMomentumBuffer; }
  static FO_INLINE constexpr Encoding encoding_of(int k, Encoding wanted) {
    return k == kMomentumBuffer ? wanted : Encoding::kPlain;
  }

  template <class Real>
  struct Scalars : Iteration::Scalars<Real> {
    bool nesterov, is_cautious;
    Real share, share2, rate, decay;
  };

  template <class Real>
  static FO_INLINE Scalars<Real> derive(const double* option, u64) {
    Scalars<Real> s{};
    Iteration::derive<Real>(s, option);
    s.nesterov = option[kNesterov] != 0;
    s.is_cautious = option[kIsCautious] != 0;
    s.share = 1 - option[kMomentum];
    s.share2 = 1 - option[kBeta2];
    s.rate = option[kLr] * option[Iteration::kGain];
    s.decay = option[kLr] * option[kWeightDecay];
    return s;
  }
};

namespace muon {

template <class Real>
using Scalars = Muon::Scalars<Real>;

inline constexpr u16 kMomentum = buffer_role(Muon::kMomentumBuffer);

// Matrix products take most of a step, so few formats need a kernel of their own.
using Variants =
    List<Fixed<DType::kFloat32>, Fixed<DType::kBFloat16, Encoding::kPlain, Rounding::kWithMaster>,
         AnyFormats<float, true>, AnyFormats<double, false>>;

// Advances the momentum, and writes the direction.
struct Advance : OverElements<Muon, kGradient | kMomentum, kMomentum | kDirections, Variants> {
  FO_SLOTS(kOutputs, output, squares(Space::kTensor))
  FO_APPLY(const Scalars<Real>& s, V&, V g, V* state, const V*, V* out) {
    state[0] = fma(s.share, g - state[0], state[0]);
    out[0] = state[Muon::kStates] = s.nesterov ? fma(s.share, g - state[0], state[0]) : state[0];
  }
};

template <class V, class Real>
FO_INLINE void move(const Scalars<Real>& s, V& p, V direction) {
  const V change = s.rate * s.restore * direction;
  p -= s.is_cautious ? add_cautious_decay(change, s.decay, p, direction)
                     : add_decay(change, s.decay, p);
}

struct Move : OverElements<Muon, kOrthogonalDirections | kWeights, kWeights, Variants> {
  FO_APPLY(const Scalars<Real>& s, V& p, V, V* state, const V*, V*) {
    move(s, p, state[Muon::kStates]);
  }
};

// NorMuon's passes, in order.

FO_INLINE constexpr Slot variance() { return {Slot::kStored, Space::kRows, Muon::kRowVariance}; }
FO_INLINE constexpr Slot factor() { return {Slot::kKept, Space::kRows, 0}; }
FO_INLINE constexpr Slot squares_before() { return {Slot::kSum, Space::kTensor, 1}; }
FO_INLINE constexpr Slot squares_after() { return {Slot::kSum, Space::kTensor, 2}; }
inline constexpr double kLeastDivisor = 1e-8;

struct SumRows : OverGrid<Muon, kOrthogonalDirections, iteration::PlainVariants> {
  FO_SLOTS(kOutputs, output, squares(Space::kRows))
  FO_APPLY(const Scalars<Real>& s, V&, V, V* state, const V*, V* out) {
    out[0] = s.restore * state[Muon::kStates];
  }
};

struct AdvanceRows : OverSide<Muon, Space::kRows> {
  FO_SLOTS(kInputs, input, variance(), squares(Space::kRows),
           Slot{Slot::kLength, Space::kTensor, 2})
  FO_SLOTS(kOutputs, output, variance(), factor(), squares_before(), squares_after())
  FO_APPLY(const Scalars<Real>& s, V&, V, V*, const V* in, V* out) {
    out[0] = in[0] + s.share2 * (in[1] / maximum(in[2], 1.0) - in[0]);
    out[1] = 1 / (sqrt(out[0]) + kLeastDivisor);
    out[2] = in[1];
    out[3] = in[1] * out[1] * out[1];
  }
};

struct RestoreNorm : OverTensor<Muon> {
  FO_SLOTS(kInputs, input, squares_before(), squares_after())
  template <class Real>
  static FO_INLINE void apply(Scalars<Real>& s, const double* in, double*) {
    s.rate *= sqrt(in[0]) / maximum<double>(sqrt(in[1]), kLeastDivisor);
  }
};

struct MoveRows : OverElements<Muon, kOrthogonalDirections | kWeights, kWeights, Variants> {
  FO_SLOTS(kInputs, input, factor())
  FO_APPLY(const Scalars<Real>& s, V& p, V, V* state, const V* in, V*) {
    move(s, p, in[0] * state[Muon::kStates]);
  }
};

// Each wave of matrices goes through all of a step before the next one (engine/waves.h).
using Stages = StagesOf<Muon, Advance, iteration::Orthogonalize<Muon>, Move>;
using NormalizedStages = StagesOf<Muon, Advance, iteration::Orthogonalize<Muon>, SumRows,
                                  AddOverRanks, AdvanceRows, AddOverRanks, RestoreNorm, MoveRows>;

}  // namespace muon

}  // namespace fo
