// Everything that is compiled into the module. Each backend builds a kernel for each entry.
#pragma once

#include "passes/noise.h"
#include "passes/norm.h"
#include "passes/rule_pass.h"
#include "passes/scale.h"
#include "passes/transcode.h"
#include "rules/adafactor.h"
#include "rules/adagrad.h"
#include "rules/adam.h"
#include "rules/lamb.h"
#include "rules/lion.h"
#include "rules/muon.h"
#include "rules/sgd.h"

namespace fo {

using BuiltIn = List<ElementWise<Adam<false>>, ElementWise<Adam<true>>, ElementWise<Sgd<false>>,
                     ElementWise<Sgd<true>>, ElementWise<Lion>, ElementWise<Adagrad>, lamb::Stages,
                     CautiousAdamStages<false>, CautiousAdamStages<true>, muon::Stages,
                     muon::NormalizedStages, iteration::OwnersStages, adafactor::MatrixStages,
                     adafactor::VectorStages, adafactor::NumberStages>;

// The passes and the rules that an item of the list above has.
template <class Body>
struct Contents {
  using Passes = Choose<(Body::kWrites & kWeights) != 0, List<RulePass<Body>, RulePass<Body, true>>,
                        List<RulePass<Body>>>;
};
template <>
struct Contents<AddOverRanks> {
  using Passes = List<>;
};
template <class... Body>
struct Contents<AtTheOwner<Body...>> {
  using Passes = List<RulePass<Body>...>;
};
template <class OfRule, class... Item>
struct Contents<StagesOf<OfRule, Item...>> {
  using Passes = Joined<typename Contents<Item>::Passes...>;
  using Rule = OfRule;
};
template <class... Stages>
struct Contents<List<Stages...>> {
  using Passes = Joined<typename Contents<Stages>::Passes...>;
  using Rules = List<typename Contents<Stages>::Rule...>;
};

// An entry that is listed twice is compiled once.
using Rules = Contents<BuiltIn>::Rules;
using GpuPasses =
    Joined<List<L2Norm, AnyNorm, Scale, AddNoise, Transcode>, Contents<BuiltIn>::Passes>;

// For weights on the host, the CPU can also take this update in its two halves.
using Halved = Update<Adam<false>, StepVariants>;
using Passes = Joined<GpuPasses, List<RulePass<WeightsOf<Halved>>, RulePass<StateOf<Halved>>>>;

inline constexpr int kPasses = count_of(Passes{});

template <class Rule>
inline constexpr int kRuleIndex = index_in<Rule>(Rules{});

template <class Pass>
inline constexpr int kPassIndex = index_in<Pass>(Passes{});

template <class... Pass>
constexpr int variant_for(int pass, Formats formats, List<Pass...>) {
  const int variants[] = {variant_of(formats, typename Pass::Variants{})...};
  return variants[pass];
}

}  // namespace fo
