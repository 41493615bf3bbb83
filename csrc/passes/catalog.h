// Everything that is compiled into the module. Each backend builds a kernel for each entry.
#pragma once

#include "passes/muon.h"
#include "passes/noise.h"
#include "passes/norm.h"
#include "passes/scale.h"
#include "passes/sweep.h"
#include "passes/transcode.h"
#include "passes/update.h"
#include "rules/adafactor.h"
#include "rules/adagrad.h"
#include "rules/adam.h"
#include "rules/lamb.h"
#include "rules/lion.h"
#include "rules/sgd.h"

namespace fo {

// The rules that are applied by an Update pass.
using PlainRules = List<Adam<false>, Adam<true>, Sgd<false>, Sgd<true>, Lamb, Lion, Adagrad>;

template <class... Rule>
List<Rule..., Muon, Adafactor> rules_with(List<Rule...>);

namespace adafactor_passes {

using SumSquares = Sweep<Adafactor, adafactor::SumSquares, WeightVariants>;
using SumRows = Sweep<Adafactor, adafactor::SumRows, FewVariants>;
using AdvanceRows = Sweep<Adafactor, adafactor::AdvanceRows, FewVariants>;
using AdvanceColumns = Sweep<Adafactor, adafactor::AdvanceColumns, FewVariants>;
using MeasureMatrix = Sweep<Adafactor, adafactor::MeasureMatrix,
                            List<Uniform<DType::kFloat32>, Uniform<DType::kBFloat16>,
                                 AnyFormats<float, false>, AnyFormats<double, false>>>;
using FindRate = Sweep<Adafactor, adafactor::FindRate, FewVariants>;
using MoveMatrix = Sweep<Adafactor, adafactor::MoveMatrix, WeightVariants>;
using MeasureVector = Sweep<Adafactor, adafactor::MeasureVector, FewVariants>;
using MoveVector = Sweep<Adafactor, adafactor::MoveVector, FewVariants>;

}  // namespace adafactor_passes

template <class... Rule>
List<L2Norm, AnyNorm, Scale, AddNoise, Transcode, Measure<Lamb>, Conclude<Measure<Lamb>>,
     MuonDirection, Conclude<MuonDirection>, MuonNormalize, MuonMove, MuonReceive, MuonReturn,
     adafactor_passes::SumSquares, adafactor_passes::SumRows, adafactor_passes::AdvanceRows,
     adafactor_passes::AdvanceColumns, adafactor_passes::MeasureMatrix, adafactor_passes::FindRate,
     adafactor_passes::MoveMatrix, adafactor_passes::MeasureVector, adafactor_passes::MoveVector,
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
