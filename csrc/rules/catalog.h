// Everything that is compiled into the module. Each backend builds a kernel for each entry.
#pragma once

#include "rules/adam.h"
#include "rules/lamb.h"
#include "rules/norm.h"
#include "rules/scale.h"
#include "rules/sgd.h"
#include "rules/transcode.h"
#include "rules/update.h"

namespace fo {

using Rules = List<Adam<false>, Adam<true>, Sgd<false>, Sgd<true>, Lamb>;

template <class... Rule>
using PassesOf = List<L2Norm, AnyNorm, Scale, Transcode, Measure<Lamb>, Update<Rule>...>;

template <class... Rule>
PassesOf<Rule...> passes_of(List<Rule...>);

using Passes = decltype(passes_of(Rules{}));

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
