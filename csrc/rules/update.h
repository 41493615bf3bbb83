// The passes that run a rule over parameters, gradients and state.
#pragma once

#include "rules/pass.h"
#include "rules/prepare.h"
#include "rules/state.h"
#include "rules/weights.h"

namespace fo {

// Zeros where nothing is rounded at random.
template <class Real, class Lanes>
FO_INLINE BitsOf<Lanes> random_bits(const Lanes& lanes, [[maybe_unused]] Formats formats,
                                    [[maybe_unused]] const RandomStream& stream) {
  if constexpr (kSame<Real, float>) {
    if (formats.is_random()) return lanes.random(stream);
  }
  return {};
}

// One thread's share of a parameter, its gradient and its state.
template <class Rule, class Variant, class Lanes>
struct Elements {
  using Value = typename Lanes::Value;

  Values<Lanes> p, g;
  Value state[Lanes::kValues][at_least_one(Rule::kStates)];
  BitsOf<Lanes> random;

  FO_INLINE Elements(const Lanes& lanes, Formats formats, void* const* arrays,
                     const RandomStream& stream) {
    FO_UNROLL
    for (int k = 0; k < Rule::kStates; ++k) {
      const auto values = load_state<Variant>(lanes, formats, arrays, k, Rule::is_signed(k));
      FO_UNROLL
      for (int i = 0; i < Lanes::kValues; ++i) state[i][k] = values[i];
    }
    p = load_weights<Variant>(lanes, formats, arrays);
    g = load(lanes, formats.input, arrays[kInput]);
    random = random_bits<typename Variant::Real>(lanes, formats, stream);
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

template <class Rule>
struct RulePass {
  using Args = StepArgs;
  using Variants = StepVariants;
  static constexpr int kStates = Rule::kStates;
  static constexpr bool kWrites = true;

  template <class Real>
  static FO_INLINE Slot<Rule, Real> begin(const Args& args, u32 slot) {
    return Slot<Rule, Real>::at(args, slot);
  }
};

template <class Rule>
struct Update : RulePass<Rule> {
  static constexpr int kSums = 0;

  template <class Variant, class Lanes, class Real>
  static FO_INLINE void run(const Lanes& lanes, const Slot<Rule, Real>& slot, Formats formats,
                            void* const* arrays, Tally<Lanes>*) {
    Elements<Rule, Variant, Lanes> e(lanes, formats, arrays, slot.stream);
    FO_UNROLL
    for (int i = 0; i < Lanes::kValues; ++i) {
      Rule::apply(slot.scalars, e.p[i], slot.grad_factor * e.g[i], e.state[i]);
    }
    if constexpr (!Rule::kMeasures) e.store_states(lanes, formats, arrays);
    if (slot.moves) store_weights<Variant>(lanes, formats, arrays, e.p, e.random);
  }
};

template <class Rule>
FO_INLINE void adapt(const StepArgs& args, u32 slot, const double* sums) {
  auto& single = Slot<Rule, float>::at(args, slot);
  auto& wide = Slot<Rule, double>::at(args, slot);
  const double param_norm = sqrt(sums[0]), change_norm = sqrt(sums[1]);
  args.ratios[slot] = single.is_double ? Rule::adapt(wide.scalars, param_norm, change_norm)
                                       : Rule::adapt(single.scalars, param_norm, change_norm);
}

// For a rule that measures: advances the state, and takes the norms of the weights and the change.
template <class Rule>
struct Measure : RulePass<Rule>, PlainSums {
  static constexpr int kSums = 2;

  template <class Variant, class Lanes, class Real>
  static FO_INLINE void run(const Lanes& lanes, const Slot<Rule, Real>& slot, Formats formats,
                            void* const* arrays, Tally<Lanes>* tallies) {
    Elements<Rule, Variant, Lanes> e(lanes, formats, arrays, slot.stream);
    Values<Lanes> change;
    FO_UNROLL
    for (int i = 0; i < Lanes::kValues; ++i) {
      change[i] = Rule::measure(slot.scalars, e.p[i], slot.grad_factor * e.g[i], e.state[i]);
    }
    e.store_states(lanes, formats, arrays);
    add_squares(lanes, e.p, tallies[0]);
    add_squares(lanes, change, tallies[1]);
  }

  static FO_INLINE void finish(const StepArgs& args, u32 slot, const double* sums) {
    if (!args.sums) return adapt<Rule>(args, slot, sums);
    FO_UNROLL
    for (int k = 0; k < kSums; ++k) args.sums[u64{slot} * kSums + k] = sums[k];
  }
};

// Takes up what Measure left in StepArgs::sums. It is given empty tensors, and only finishes.
template <class Rule>
struct Adapt : PlainSums {
  using Args = StepArgs;
  using Variants = List<Uniform<DType::kFloat32>>;
  static constexpr int kStates = 0, kSums = 1;
  static constexpr bool kWrites = false, idle = true;

  template <class Real>
  static FO_INLINE Adapt begin(const Args&, u32) {
    return {};
  }

  template <class, class Lanes>
  static FO_INLINE void run(const Lanes&, const Adapt&, Formats, void* const*, Tally<Lanes>*) {}

  static FO_INLINE void finish(const StepArgs& args, u32 slot, const double*) {
    adapt<Rule>(args, slot, args.sums + u64{slot} * Measure<Rule>::kSums);
  }
};

}  // namespace fo
