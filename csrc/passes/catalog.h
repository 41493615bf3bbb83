// Everything that is compiled into the module. Each backend builds a kernel for each entry.
#pragma once

#include "passes/muon.h"
#include "passes/noise.h"
#include "passes/norm.h"
#include "passes/scale.h"
#include "passes/transcode.h"
#include "passes/update.h"
#include "rules/adagrad.h"
#include "rules/adam.h"
#include "rules/lamb.h"
#include "rules/lion.h"
#include "rules/sgd.h"

namespace fo {

// The rules that are applied by an Update pass.
using PlainRules = List<Adam<false>, Adam<true>, Sgd<false>, Sgd<true>, Lamb, Lion, Adagrad>;

template <class... Rule>
List<Rule..., Muon> rules_with(List<Rule...>);

template <class... Rule>
List<L2Norm, AnyNorm, Scale, AddNoise, Transcode, Measure<Lamb>, Conclude<Measure<Lamb>>,
     MuonDirection, Conclude<MuonDirection>, MuonNormalize, MuonMove, MuonReceive, MuonReturn,
     Update<Rule>...>
    passes_with(List<Rule...>);

using Rules = decltype(rules_with(PlainRules{}));
using Passes = decltype(passes_with(PlainRules{}));

inline constexpr int kRules = count_of(Rules{});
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
