// The program of each rule. This is the only place in the engine that tells rules apart.
#pragma once

#include "engine/program.h"
#include "passes/catalog.h"

namespace fo {

// The one stage of an element-wise rule.
inline Stage whole_update(int pass) {
  return {Stage::kPass, pass, kGradient | kWeights | kBuffers, kWeights | kBuffers};
}

template <class Rule>
Program built_in(std::vector<Stage> stages) {
  return {std::move(stages), std::max<u32>(sizeof(TensorScalars<Rule, double>), kScalarsBytes),
          [](Backend& backend, Formats) { return backend.prepare_kernel(kRuleIndex<Rule>); },
          &Backend::pass_kernel};
}

template <class Rule>
Program program_of() {
  return built_in<Rule>({whole_update(kPassIndex<Update<Rule>>)});
}

template <>
inline Program program_of<Lamb>() {
  return built_in<Lamb>({
      {Stage::kSum, kPassIndex<Measure<Lamb>>, kGradient | kWeights | kBuffers, kBuffers},
      {Stage::kExchange},
      {Stage::kConclude, kPassIndex<Conclude<Measure<Lamb>>>},
      {Stage::kPass, kPassIndex<Update<Lamb>>, kWeights | kBuffers, kWeights},
  });
}

template <>
inline Program program_of<Muon>() {
  Program program = built_in<Muon>({
      {Stage::kSum, kPassIndex<MuonDirection>, kGradient | kBuffers, kBuffers | kScratch},
      {Stage::kConclude, kPassIndex<Conclude<MuonDirection>>},
      {Stage::kPass, kPassIndex<MuonNormalize>, kScratch, kScratch},
      {Stage::kIterate},
      {Stage::kPass, kPassIndex<MuonMove>, kScratch | kWeights, kWeights},
  });
  const auto polynomial = [](const Options& options) {
    const auto at = [&](int index) { return static_cast<float>(read(options[index])); };
    return NewtonSchulz::Polynomial{at(Muon::kA), at(Muon::kB), at(Muon::kC),
                                    static_cast<int>(at(Muon::kRounds))};
  };
  const auto fit_to = [](Options& options, i64 rows, i64 columns) {
    options[Muon::kGain] = Number::of(Muon::gain(read(options[Muon::kAdjustment]), rows, columns));
  };
  program.iteration = Iteration{polynomial, fit_to};
  return program;
}

// `load` gives a traced rule's kernels for a device and an index among StepVariants.
inline Program traced_program(u32 scalars_bytes, std::function<Compiled(Device, int)> load) {
  const auto compiled = [load](Backend& backend, Formats formats) {
    return load(backend.device(), variant_of(formats, StepVariants{}));
  };
  return {
      {whole_update(0)},
      scalars_bytes,
      [=](Backend& backend, Formats formats) { return compiled(backend, formats).prepare; },
      [=](Backend& backend, int, Formats formats) { return compiled(backend, formats).update; }};
}

}  // namespace fo
