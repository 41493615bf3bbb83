// The passes that run a rule over parameters, gradients and state.
#pragma once

#include "formats/state.h"
#include "formats/weights.h"
#include "passes/pass.h"
#include "passes/prepare.h"

namespace fo {

// What a pass of a step knows of one tensor.
template <class Rule, class Real>
struct TensorConstants : TensorScalars<Rule, Real> {
  const IndexMap* map;  // may be read only if the formats say that the tensor is scattered

  // Zeros where nothing is rounded at random.
  template <class Lanes>
  FO_INLINE BitsOf<Lanes> random_bits(const Lanes& lanes, [[maybe_unused]] Formats formats) const {
    if constexpr (kSame<Real, float>) {
      if (formats.is_random()) {
        return lanes.random(this->stream, formats.is_scattered ? map : nullptr);
      }
    }
    return {};
  }
};

// One thread's share of a parameter, its gradient and its state.
template <class Rule, class Variant, class Lanes, bool kHasGradient = true>
struct Elements {
  using Value = typename Lanes::Value;

  Values<Lanes> p, g;
  Value state[Lanes::kValues][at_least_one(Rule::kStates)];
  BitsOf<Lanes> random;

  FO_INLINE Elements(const Lanes& lanes, Formats formats, void* const* arrays,
                     const TensorConstants<Rule, typename Variant::Real>& tensor) {
    FO_UNROLL
    for (int k = 0; k < Rule::kStates; ++k) {
      const auto values = load_state<Variant>(lanes, formats, arrays, k, Rule::is_signed(k));
      FO_UNROLL
      for (int i = 0; i < Lanes::kValues; ++i) state[i][k] = values[i];
    }
    p = load_weights<Variant>(lanes, formats, arrays);
    g = kHasGradient ? load(lanes, formats.input, arrays[kInput]) : Values<Lanes>{};
    random = tensor.random_bits(lanes, formats);
  }

  FO_INLINE void store_states(const Lanes& lanes, Formats formats, void* const* arrays) const {
    FO_UNROLL
    for (int k = 0; k < Rule::kStates; ++k) {
      Values<Lanes> values;
      FO_UNROLL
      for (int i = 0; i < Lanes::kValues; ++i) values[i] = state[i][k];
      store_state<Variant>(lanes, formats, arrays, k, Rule::is_signed(k), values, random);
    }
  }
};

// What the passes of a step have in common.
template <class Rule>
struct RulePass {
  using Args = StepArgs;
  using Variants = StepVariants;
  static constexpr int kStates = Rule::kStates;
  static constexpr bool kWrites = true;

  template <class Real>
  static FO_INLINE TensorConstants<Rule, Real> begin(const Args& args, u32 tensor_index) {
    return {TensorScalars<Rule, Real>::at(args, tensor_index), index_map_at(args, tensor_index)};
  }
};

// Applies the rule. One that measures has used the gradient and stored its state already.
template <class Rule>
struct Update : RulePass<Rule> {
  static constexpr int kSums = 0;
  static constexpr bool kMovesWeights = true;

  template <class Variant, class Lanes, class Real>
  static FO_INLINE void run(const Lanes& lanes, const TensorConstants<Rule, Real>& tensor,
                            Formats formats, void* const* arrays, Tally<Lanes>*) {
    Elements<Rule, Variant, Lanes, !Rule::kMeasures> e(lanes, formats, arrays, tensor);
    FO_UNROLL
    for (int i = 0; i < Lanes::kValues; ++i) {
      Rule::apply(tensor.scalars, e.p[i], tensor.grad_factor * e.g[i], e.state[i]);
    }
    if constexpr (!Rule::kMeasures) e.store_states(lanes, formats, arrays);
    if (tensor.moves) store_weights<Variant>(lanes, formats, arrays, e.p, e.random);
  }
};

// For a pass of a step whose sums go to Pass::conclude(): at once, or later by way of Conclude.
template <class Pass>
struct Concluding : PlainSums {
  static FO_INLINE void finish(const StepArgs& args, u32 tensor_index, const double* sums) {
    if (!args.sums) return Pass::conclude(args, tensor_index, sums);
    FO_UNROLL
    for (int k = 0; k < kMaxSums; ++k) {
      args.sums[u64{tensor_index} * kMaxSums + k] = k < Pass::kSums ? sums[k] : 0;
    }
  }
};

// For a rule that measures: advances the state, and takes the norms of the weights and the change.
template <class Rule>
struct Measure : RulePass<Rule>, Concluding<Measure<Rule>> {
  static constexpr int kSums = 2;

  template <class Variant, class Lanes, class Real>
  static FO_INLINE void run(const Lanes& lanes, const TensorConstants<Rule, Real>& tensor,
                            Formats formats, void* const* arrays, Tally<Lanes>* tallies) {
    Elements<Rule, Variant, Lanes> e(lanes, formats, arrays, tensor);
    Values<Lanes> change;
    FO_UNROLL
    for (int i = 0; i < Lanes::kValues; ++i) {
      change[i] = Rule::measure(tensor.scalars, e.p[i], tensor.grad_factor * e.g[i], e.state[i]);
    }
    e.store_states(lanes, formats, arrays);
    add_squares(lanes, e.p, tallies[0]);
    add_squares(lanes, change, tallies[1]);
  }

  static FO_INLINE void conclude(const StepArgs& args, u32 tensor_index, const double* sums) {
    auto& single = TensorScalars<Rule, float>::at(args, tensor_index);
    auto& wide = TensorScalars<Rule, double>::at(args, tensor_index);
    const double param_norm = sqrt(sums[0]), change_norm = sqrt(sums[1]);
    args.ratios[tensor_index] = single.is_double
                                    ? Rule::adapt(wide.scalars, param_norm, change_norm)
                                    : Rule::adapt(single.scalars, param_norm, change_norm);
  }
};

// Takes up the sums that a pass left in StepArgs::sums. It is given empty tensors, and only
// finishes.
template <class Pass>
struct Conclude : PlainSums {
  using Args = StepArgs;
  using Variants = List<Uniform<DType::kFloat32>>;
  static constexpr int kStates = 0, kSums = 1;
  static constexpr bool kWrites = false, idle = true;

  template <class Real>
  static FO_INLINE Conclude begin(const Args&, u32) {
    return {};
  }

  template <class, class Lanes>
  static FO_INLINE void run(const Lanes&, const Conclude&, Formats, void* const*, Tally<Lanes>*) {}

  static FO_INLINE void finish(const StepArgs& args, u32 tensor_index, const double*) {
    Pass::conclude(args, tensor_index, args.sums + u64{tensor_index} * kMaxSums);
  }
};

}  // namespace fo
