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

// The stages of Muon that need whole matrices, between a first and a last one.
inline Program muon_program(Stage first, Stage last) {
  Program program = built_in<Muon>({
      first,
      {Stage::kConclude, kPassIndex<Conclude<MuonDirection>>},
      {Stage::kPass, kPassIndex<MuonNormalize>, kScratch, kScratch},
      {Stage::kIterate},
      last,
  });
  program.iteration =
      Iteration{[](Options& options, i64 rows, i64 columns, const NewtonSchulz& iteration) {
        options[Muon::kGain] =
            Number::of(Muon::gain(read(options[Muon::kAdjustment]), rows, columns));
        options[Muon::kIsFloat16] = Number::of(iteration.dtype() == DType::kFloat16);
        options[Muon::kScale] = Number::of(iteration.scale());
      }};
  return program;
}

template <>
inline Program program_of<Muon>() {
  return muon_program(
      {Stage::kSum, kPassIndex<MuonDirection>, kGradient | kBuffers, kBuffers | kScratch},
      {Stage::kPass, kPassIndex<MuonMove>, kScratch | kWeights, kWeights});
}

// For the owner of directions that were made elsewhere. They stand as both gradient and weights.
inline Program orthogonalizing_program() {
  return muon_program({Stage::kSum, kPassIndex<MuonReceive>, kGradient, kScratch},
                      {Stage::kPass, kPassIndex<MuonReturn>, kScratch, kWeights});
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
