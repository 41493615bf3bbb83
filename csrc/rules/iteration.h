// The passes around the matrix products of engine/newton_schulz.h, for any rule that
// orthogonalises.
//
// Such a rule has one pass that writes a direction and sums its squares. FindDivisor and Normalize
// follow, and then the products. Later passes read the orthogonal direction, and multiply it by
// Scalars::restore. A pass finds a direction in `state`, after the rule's own buffers. Each of a
// tensor's matrices acts as a tensor of its own in all those passes (engine/waves.h).
#pragma once

#include "formats/numbers.h"
#include "rules/passes.h"

namespace fo {

// The rule's options start with these, and its scalars derive from these.
struct Iteration {
  enum Option {
    kLeastNorm = kFirstOwnOption,
    kAdjustment,
    // These two are not the group's, but follow from a matrix's shape.
    kGain,   // what kAdjustment makes of it
    kScale,  // of the products' input and output; 1 unless they are in float16
    kOptions
  };
  enum Adjustment { kOriginal, kMatchAdamW, kSpectralUnclamped, kNoGain };

  template <class Real>
  struct Scalars {
    Real least_norm, restore;
    // The direction is normalised as direction * factor / divisor. Its norm decides both.
    float scale, factor, divisor;
  };

  static FO_INLINE double gain(double adjustment, double rows, double columns) {
    if (adjustment == kNoGain) return 1;
    if (adjustment == kMatchAdamW) return 0.2 * sqrt(maximum(rows, columns));
    return rows > columns || adjustment == kSpectralUnclamped ? sqrt(rows / columns) : 1;
  }

  template <class Real>
  static FO_INLINE void derive(Scalars<Real>& s, const double* option) {
    s.least_norm = option[kLeastNorm];
    s.scale = option[kScale];
    s.restore = 1 / option[kScale];
  }
};

namespace iteration {

// Arranges that the direction is divided by max(norm, least_norm), whatever their size.
template <class Rule, int kSquares>
struct FindDivisor : OverTensor<Rule> {
  FO_SLOTS(kInputs, input, squares(Space::kTensor, kSquares))
  template <class Real>
  static FO_INLINE void apply(Iteration::Scalars<Real>& s, const double* in, double*) {
    const bool is_float16 = s.scale != 1;
    const double norm = sqrt(in[0]);
    double divisor = maximum<double>(norm, s.least_norm);
    if (divisor == 0) divisor = 1;
    // A direction far below least_norm would vanish in float16. The iteration is linear down there,
    // so it is given a larger one, and `restore` makes up for that.
    constexpr double kLeastShare = 0x1p-14;
    if (is_float16 && norm > 0 && norm < kLeastShare * divisor) {
      s.restore *= norm / (kLeastShare * divisor);
      divisor = norm / kLeastShare;
    }
    s.factor = divisor > 0x1p64 ? 0x1p-64f : divisor < 0x1p-64 ? 0x1p64f : 1;
    s.divisor = static_cast<float>(divisor * s.factor) / s.scale;
    // Rounded as torch rounds it: the iteration would magnify a difference in its input.
    if (!is_float16) s.divisor = from_bfloat16<float>(to_bfloat16(s.divisor));
  }
};

using PlainVariants = List<AnyFormats<float, false>, AnyFormats<double, false>>;

template <class Rule, class Variants = PlainVariants>
struct Normalize : OverElements<Rule, kDirections, kUnitDirections, Variants> {
  FO_APPLY(const Iteration::Scalars<Real>& s, V&, V, V* state, const V*, V*) {
    state[Rule::kStates] = Real{s.factor} * state[Rule::kStates] / Real{s.divisor};
  }
};

// What a rule lists where it orthogonalises. `kSquares` is the slot of the direction's squares.
template <class Rule, int kSquares = 0, class Variants = PlainVariants>
using Orthogonalize = AtTheOwner<FindDivisor<Rule, kSquares>, Normalize<Rule, Variants>>;

// A matrix that lies on several ranks, or that has replicas, leaves as a direction for the one rank
// that owns it (_sharding/owners.py). That rank runs the stages below, in which the whole direction
// takes the place of the weights, and sends the result back for the rule's later passes. A matrix
// that is not one run of memory is copied together, and is owned by its own rank.
struct Owner : NarrowRule {
  static constexpr int kStates = 0;
  static FO_INLINE constexpr bool is_signed(int) { return true; }

  template <class Real>
  struct Scalars : Iteration::Scalars<Real> {
    Real gain;
  };

  template <class Real>
  static FO_INLINE Scalars<Real> derive(const double* option, u64) {
    Scalars<Real> s{};
    Iteration::derive<Real>(s, option);
    s.gain = option[Iteration::kGain];
    return s;
  }
};

using OwnersVariants = List<Fixed<DType::kBFloat16>>;

struct Receive : OverElements<Owner, kWeights, kDirections, OwnersVariants> {
  FO_SLOTS(kOutputs, output, squares(Space::kTensor))
  FO_APPLY(const Owner::Scalars<Real>&, V& p, V, V* state, const V*, V* out) {
    out[0] = state[0] = p;
  }
};

struct Return : OverElements<Owner, kOrthogonalDirections, kWeights, OwnersVariants> {
  FO_APPLY(const Owner::Scalars<Real>& s, V& p, V, V* state, const V*, V*) {
    p = state[0] * (s.gain * s.restore);
  }
};

using OwnersStages = StagesOf<Owner, Receive, Orthogonalize<Owner, 0, OwnersVariants>, Return>;

}  // namespace iteration

}  // namespace fo
