// Muon's element-wise passes, on either side of engine/newton_schulz.h. A direction is in bfloat16
// until it is normalised, and from then on in the iteration's type.
#pragma once

#include "passes/update.h"
#include "rules/muon.h"

namespace fo {

// Matrix products take most of a step, so few formats need a kernel of their own.
using MuonVariants =
    List<Fixed<DType::kFloat32>, Fixed<DType::kBFloat16, DType::kFloat32, Rounding::kWithMaster>,
         AnyFormats<float, true>, AnyFormats<double, false>>;

template <class Real>
FO_INLINE DType iterated_type(const Muon::Scalars<Real>& scalars) {
  return scalars.is_float16 ? DType::kFloat16 : DType::kBFloat16;
}

// Advances the momentum. The output is the direction, whose norm goes to Muon::adapt.
struct MuonDirection : RulePass<Muon>, Concluding<MuonDirection> {
  using Variants = MuonVariants;
  static constexpr int kSums = 1;

  template <class Variant, class Lanes, class Real>
  static FO_INLINE void run(const Lanes& lanes, const TensorConstants<Muon, Real>& tensor,
                            Formats formats, void* const* arrays, Tally<Lanes>* tallies) {
    Values<Lanes> mean = load_state<Variant>(lanes, formats, arrays, 0, true);
    Values<Lanes> direction = load(lanes, formats.input, arrays[kInput]);
    const Real share = tensor.scalars.share;
    FO_UNROLL
    for (int i = 0; i < Lanes::kValues; ++i) {
      const auto g = tensor.grad_factor * direction[i];
      mean[i] = fma(share, g - mean[i], mean[i]);
      direction[i] = tensor.scalars.nesterov ? fma(share, g - mean[i], mean[i]) : mean[i];
    }
    store_state<Variant>(lanes, formats, arrays, 0, true, mean, tensor.random_bits(lanes, formats));
    store(lanes, DType::kBFloat16, arrays[kOutput], direction);
    add_squares(lanes, direction, tallies[0]);
  }

  static FO_INLINE void conclude(const StepArgs& args, u32 tensor_index, const double* sums) {
    if (ScalarsHead::at(args, tensor_index).is_double) {
      adapt(TensorScalars<Muon, double>::at(args, tensor_index).scalars, sqrt(sums[0]));
    } else {
      adapt(TensorScalars<Muon, float>::at(args, tensor_index).scalars, sqrt(sums[0]));
    }
  }

  template <class Real>
  static FO_INLINE void adapt(Muon::Scalars<Real>& s, double norm) {
    Muon::adapt(s, norm);
    // Rounded as torch rounds it: the iteration would magnify a difference in its input.
    if (!s.is_float16) s.divisor = from_bfloat16<float>(to_bfloat16(s.divisor));
  }
};

// Divides the direction, which is the output, by its norm.
struct MuonNormalize : RulePass<Muon> {
  using Variants = List<AnyFormats<float, false>, AnyFormats<double, false>>;
  static constexpr int kStates = 0, kSums = 0;

  template <class, class Lanes, class Real>
  static FO_INLINE void run(const Lanes& lanes, const TensorConstants<Muon, Real>& tensor, Formats,
                            void* const* arrays, Tally<Lanes>*) {
    const Real factor = tensor.scalars.factor, divisor = tensor.scalars.divisor;
    Values<Lanes> direction = load(lanes, DType::kBFloat16, arrays[kOutput]);
    FO_UNROLL
    for (int i = 0; i < Lanes::kValues; ++i) direction[i] = factor * direction[i] / divisor;
    store(lanes, iterated_type(tensor.scalars), arrays[kOutput], direction);
  }
};

// Moves the weights. The input is the orthogonalised direction.
struct MuonMove : RulePass<Muon> {
  using Variants = MuonVariants;
  static constexpr int kStates = 0, kSums = 0;
  static constexpr bool kMovesWeights = true;

  template <class Variant, class Lanes, class Real>
  static FO_INLINE void run(const Lanes& lanes, const TensorConstants<Muon, Real>& tensor,
                            Formats formats, void* const* arrays, Tally<Lanes>*) {
    Values<Lanes> p = load_weights<Variant>(lanes, formats, arrays);
    const Values<Lanes> direction = load(lanes, iterated_type(tensor.scalars), arrays[kInput]);
    FO_UNROLL
    for (int i = 0; i < Lanes::kValues; ++i) {
      p[i] -= add_decay(tensor.scalars.rate * direction[i], tensor.scalars.decay, p[i]);
    }
    if (!tensor.moves) return;
    store_weights<Variant>(lanes, formats, arrays, p, tensor.random_bits(lanes, formats));
  }
};

// In place of MuonDirection, for the owner of a direction that was made elsewhere: copies it.
struct MuonReceive : RulePass<Muon>, Concluding<MuonDirection> {
  using Variants = List<Fixed<DType::kBFloat16>>;
  static constexpr int kStates = 0, kSums = 1;

  template <class, class Lanes, class Constants>
  static FO_INLINE void run(const Lanes& lanes, const Constants&, Formats, void* const* arrays,
                            Tally<Lanes>* tallies) {
    const Values<Lanes> direction = load(lanes, DType::kBFloat16, arrays[kInput]);
    store(lanes, DType::kBFloat16, arrays[kOutput], direction);
    add_squares(lanes, direction, tallies[0]);
  }
};

// In place of MuonMove, for that owner: the output is the orthogonalised direction times the rate.
struct MuonReturn : RulePass<Muon> {
  using Variants = List<Fixed<DType::kBFloat16>>;
  static constexpr int kStates = 0, kSums = 0;

  template <class, class Lanes, class Constants>
  static FO_INLINE void run(const Lanes& lanes, const Constants& tensor, Formats,
                            void* const* arrays, Tally<Lanes>*) {
    Values<Lanes> direction = load(lanes, iterated_type(tensor.scalars), arrays[kInput]);
    FO_UNROLL
    for (int i = 0; i < Lanes::kValues; ++i) direction[i] *= tensor.scalars.rate;
    store(lanes, DType::kBFloat16, arrays[kOutput], direction);
  }
};

}  // namespace fo
