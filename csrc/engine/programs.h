// Making the program of a built-in rule, or of a traced one.
#pragma once

#include "engine/program.h"
#include "passes/catalog.h"

namespace fo {

template <class Body>
Stage stage_of(int pass_with_statistics = -1) {
  Stage stage{Body::kSpace,
              Body::kOnGrid,
              Body::kReads,
              Body::kWrites,
              {},
              {},
              kPassIndex<RulePass<Body>>,
              pass_with_statistics};
  for (int j = 0; j < Body::kInputs; ++j) stage.inputs.push_back(Body::input(j));
  for (int j = 0; j < Body::kOutputs; ++j) stage.outputs.push_back(Body::output(j));
  return stage;
}

template <class Body>
void add_to(Program& program, Body) {
  constexpr bool kMoves = Body::kWrites & kWeights;
  program.add(stage_of<Body>(kPassIndex<RulePass<Body, kMoves>>));
  if constexpr (kSame<Body, Halved>) {
    program.halves = {stage_of<WeightsOf<Body>>(), stage_of<StateOf<Body>>(),
                      Body::Rule::state_ignores_weights};
  }
}

inline void add_to(Program& program, AddOverRanks) { program.add(Exchange::kSums); }

template <class... Body>
void add_to(Program& program, AtTheOwner<Body...>) {
  ((add_to(program, Body{}), program.stages.back().is_owners = true), ...);
  program.add(Exchange::kMatrices);
}

template <class Rule, class... Item>
Program program_of(StagesOf<Rule, Item...>) {
  Program program{
      std::max<u32>(sizeof(TensorScalars<Rule, double>), kScalarsBytes),
      [](Backend& backend, Formats) { return backend.prepare_kernel(kRuleIndex<Rule>); },
      [](Backend& backend, int pass, Outline, Formats formats) {
        return backend.pass_kernel(pass, formats);
      }};
  (add_to(program, Item{}), ...);
  return program;
}

// It has no stages yet. `load` gives the rule's entry points for a device and an index among
// StepVariants. With its last argument it gives only the pass that takes the statistics.
inline Program traced_program(u32 scalars_bytes, std::function<Compiled(Device, int, bool)> load) {
  const auto compiled = [load](Backend& backend, Outline pass, Formats formats) {
    return load(backend.device(), variant_of(formats, StepVariants{}), pass.takes_statistics);
  };
  return {scalars_bytes,
          [=](Backend& backend, Formats formats) {
            return backend.loaded_kernel(compiled(backend, {}, formats).prepare, {}, formats);
          },
          [=](Backend& backend, int pass, Outline outline, Formats formats) {
            const void* entry = compiled(backend, outline, formats).passes.at(pass);
            return backend.loaded_kernel(entry, outline, formats);
          }};
}

}  // namespace fo
