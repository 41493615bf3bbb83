// The passes that run a rule over parameters, gradients and state.
#pragma once

#include "rules/pass.h"
#include "rules/prepare.h"

namespace fo {

// One thread's share of a parameter, its gradient and its state.
template <class Rule, class Lanes>
struct Elements {
  using Value = typename Lanes::Value;

  Values<Lanes> p, g;
  Value state[Lanes::kValues][at_least_one(Rule::kStates)];

  FO_INLINE Elements(const Lanes& lanes, Formats formats, void* const* arrays) {
    FO_UNROLL
    for (int k = 0; k < Rule::kStates; ++k) {
      const Values<Lanes> values = load(lanes, formats.state(), arrays[kFirstState + k]);
      FO_UNROLL
      for (int i = 0; i < Lanes::kValues; ++i) state[i][k] = values[i];
    }
    p = load(lanes, formats.output, arrays[kOutput]);
    g = load(lanes, formats.input, arrays[kInput]);
  }

  FO_INLINE void store_state(const Lanes& lanes, Formats formats, void* const* arrays) const {
    FO_UNROLL
    for (int k = 0; k < Rule::kStates; ++k) {
      Values<Lanes> values;
      FO_UNROLL
      for (int i = 0; i < Lanes::kValues; ++i) values[i] = state[i][k];
      store(lanes, formats.state(), arrays[kFirstState + k], values);
    }
  }
};

template <class Rule>
struct RulePass {
  using Args = StepArgs;
  static constexpr int kArrays = kFirstState + Rule::kStates;

  template <class Real>
  static FO_INLINE Slot<Rule, Real> begin(const Args& args, u32 slot) {
    return Slot<Rule, Real>::at(args, slot);
  }
};

template <class Rule>
struct Update : RulePass<Rule> {
  static constexpr int kSums = 0;

  template <class Lanes, class Real>
  static FO_INLINE void run(const Lanes& lanes, const Slot<Rule, Real>& slot, Formats formats,
                            void* const* arrays, Tally<Lanes>*) {
    Elements<Rule, Lanes> e(lanes, formats, arrays);
    FO_UNROLL
    for (int i = 0; i < Lanes::kValues; ++i) {
      Rule::apply(slot.scalars, e.p[i], slot.grad_factor * e.g[i], e.state[i]);
    }
    if constexpr (!Rule::kMeasures) e.store_state(lanes, formats, arrays);
    if (slot.moves) store(lanes, formats.output, arrays[kOutput], e.p);
  }
};

// For a rule that measures: advances the state, and takes the norms of the weights and the change.
template <class Rule>
struct Measure : RulePass<Rule>, PlainSums {
  static constexpr int kSums = 2;

  template <class Lanes, class Real>
  static FO_INLINE void run(const Lanes& lanes, const Slot<Rule, Real>& slot, Formats formats,
                            void* const* arrays, Tally<Lanes>* tallies) {
    Elements<Rule, Lanes> e(lanes, formats, arrays);
    Values<Lanes> change;
    FO_UNROLL
    for (int i = 0; i < Lanes::kValues; ++i) {
      change[i] = Rule::measure(slot.scalars, e.p[i], slot.grad_factor * e.g[i], e.state[i]);
    }
    e.store_state(lanes, formats, arrays);
    add_squares(lanes, e.p, tallies[0]);
    add_squares(lanes, change, tallies[1]);
  }

  static FO_INLINE void finish(const StepArgs& args, u32 slot, const double* sums) {
    auto& single = Slot<Rule, float>::at(args, slot);
    auto& wide = Slot<Rule, double>::at(args, slot);
    const double param_norm = sqrt(sums[0]), change_norm = sqrt(sums[1]);
    args.ratios[slot] = single.is_double ? Rule::adapt(wide.scalars, param_norm, change_norm)
                                         : Rule::adapt(single.scalars, param_norm, change_norm);
  }
};

}  // namespace fo
