// Muon's element-wise passes, on either side of engine/newton_schulz.h. They hand that a direction
// in bfloat16.
#pragma once

#include "passes/update.h"
#include "rules/muon.h"

namespace fo {

// Matrix products take most of a step, so few formats need a kernel of their own.
using MuonVariants =
    List<Fixed<DType::kFloat32>, Fixed<DType::kBFloat16, DType::kFloat32, Rounding::kWithMaster>,
         AnyFormats<float, true>, AnyFormats<double, false>>;

// Advances the momentum. The output is the direction, whose norm goes to ScalarsHead::norm.
struct MuonDirection : RulePass<Muon>, Concluding<MuonDirection> {
  using Variants = MuonVariants;
  static constexpr int kSums = 1;

  template <class Variant, class Lanes, class Real>
  static FO_INLINE void run(const Lanes& lanes, const TensorScalars<Muon, Real>& tensor,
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
    store_state<Variant>(lanes, formats, arrays, 0, true, mean,
                         random_bits<Real>(lanes, formats, tensor.stream));
    store(lanes, DType::kBFloat16, arrays[kOutput], direction);
    add_squares(lanes, direction, tallies[0]);
  }

  static FO_INLINE void conclude(const StepArgs& args, u32 tensor_index, const double* sums) {
    const double eps = ScalarsHead::at(args, tensor_index).is_double
                           ? TensorScalars<Muon, double>::at(args, tensor_index).scalars.eps
                           : TensorScalars<Muon, float>::at(args, tensor_index).scalars.eps;
    // Rounded as torch rounds it: the iteration would magnify a difference in its input.
    const float norm = static_cast<float>(maximum(sqrt(sums[0]), eps));
    ScalarsHead::at(args, tensor_index).norm = from_bfloat16<float>(to_bfloat16(norm));
  }
};

// Divides the direction, which is the output, by its norm.
struct MuonNormalize {
  using Args = StepArgs;
  using Variants = List<Fixed<DType::kBFloat16>>;
  static constexpr int kStates = 0, kSums = 0;
  static constexpr bool kWrites = true;

  struct Constants {
    bool idle;
    float norm;
  };

  template <class Real>
  static FO_INLINE Constants begin(const Args& args, u32 tensor_index) {
    const ScalarsHead& tensor = ScalarsHead::at(args, tensor_index);
    return {tensor.idle, tensor.norm};
  }

  template <class, class Lanes>
  static FO_INLINE void run(const Lanes& lanes, const Constants& constants, Formats,
                            void* const* arrays, Tally<Lanes>*) {
    Values<Lanes> direction = load(lanes, DType::kBFloat16, arrays[kOutput]);
    FO_UNROLL
    for (int i = 0; i < Lanes::kValues; ++i) direction[i] /= constants.norm;
    store(lanes, DType::kBFloat16, arrays[kOutput], direction);
  }
};

// Moves the weights. The input is the orthogonalised direction.
struct MuonMove : RulePass<Muon> {
  using Variants = MuonVariants;
  static constexpr int kStates = 0, kSums = 0;

  template <class Variant, class Lanes, class Real>
  static FO_INLINE void run(const Lanes& lanes, const TensorScalars<Muon, Real>& tensor,
                            Formats formats, void* const* arrays, Tally<Lanes>*) {
    Values<Lanes> p = load_weights<Variant>(lanes, formats, arrays);
    const Values<Lanes> direction = load(lanes, DType::kBFloat16, arrays[kInput]);
    FO_UNROLL
    for (int i = 0; i < Lanes::kValues; ++i) {
      p[i] -= add_decay(tensor.scalars.rate * direction[i], tensor.scalars.decay, p[i]);
    }
    if (!tensor.moves) return;
    store_weights<Variant>(lanes, formats, arrays, p,
                           random_bits<Real>(lanes, formats, tensor.stream));
  }
};

}  // namespace fo
