// The program of each rule. This is the only place in the engine that tells rules apart.
#pragma once

#include "engine/program.h"
#include "passes/catalog.h"

namespace fo {

// What a stage that moves the weights reads and writes for that.
inline constexpr u16 kMoved = kWeights | kAverages;

template <class Rule>
Program built_in(std::vector<Stage> stages) {
  return {std::move(stages), std::max<u32>(sizeof(TensorScalars<Rule, double>), kScalarsBytes),
          [](Backend& backend, Formats) { return backend.prepare_kernel(kRuleIndex<Rule>); },
          [](Backend& backend, const Stage& stage, Formats formats) {
            return backend.pass_kernel(stage.pass, formats);
          }};
}

template <class Rule>
Program program_of() {
  return built_in<Rule>(
      {{Stage::kPass, kPassIndex<Update<Rule>>, kGradient | kMoved | kBuffers, kMoved | kBuffers}});
}

template <>
inline Program program_of<Lamb>() {
  return built_in<Lamb>({
      {Stage::kSum, kPassIndex<Measure<Lamb>>, kGradient | kWeights | kBuffers, kBuffers},
      {Stage::kExchange},
      {Stage::kConclude, kPassIndex<Conclude<Measure<Lamb>>>},
      {Stage::kPass, kPassIndex<Update<Lamb>>, kMoved | kBuffers, kMoved},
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
      {Stage::kPass, kPassIndex<MuonMove>, kScratch | kMoved, kMoved});
}

// For the owner of directions that were made elsewhere. They stand as both gradient and weights.
inline Program orthogonalizing_program() {
  return muon_program({Stage::kSum, kPassIndex<MuonReceive>, kGradient, kScratch},
                      {Stage::kPass, kPassIndex<MuonReturn>, kScratch, kWeights});
}

template <class Rule, class... Pass>
void add_sweeps(Program& program, int turn) {
  const auto add = [&](auto pass) {
    using Own = decltype(pass);
    std::vector<Slot> outputs;
    for (int j = 0; j < Own::kOutputs; ++j) outputs.push_back(Own::output(j));
    program.add_sweep(kPassIndex<Own>, turn, Own::kSpace, Own::kOnGrid, Own::kReads, Own::kWrites,
                      outputs, Rule::kStates);
  };
  (add(Pass{}), ...);
}

// For a tensor of two dimensions or more.
inline Program factored_adafactor_program() {
  using namespace adafactor_passes;
  Program program = built_in<Adafactor>({});
  program.buffers = 1 << Adafactor::kRowVariance | 1 << Adafactor::kColumnVariance;
  add_sweeps<Adafactor, SumSquares>(program, 0);
  add_sweeps<Adafactor, SumRows>(program, 1);
  add_sweeps<Adafactor, AdvanceRows, AdvanceColumns, MeasureMatrix>(program, 2);
  add_sweeps<Adafactor, FindRate, MoveMatrix>(program, 3);
  return program;
}

// Its sums wait for the same turn as a matrix's last ones, so they need no collective of their own.
inline Program vector_adafactor_program() {
  using namespace adafactor_passes;
  Program program = built_in<Adafactor>({});
  program.buffers = 1 << Adafactor::kVariance;
  add_sweeps<Adafactor, MeasureVector>(program, 2);
  add_sweeps<Adafactor, FindRate, MoveVector>(program, 3);
  return program;
}

// It has no sweeps yet. `load` gives a traced rule's entry points for a device and an index among
// StepVariants.
inline Program traced_program(u32 scalars_bytes, std::function<Compiled(Device, int)> load) {
  const auto compiled = [load](Backend& backend, Formats formats) {
    return load(backend.device(), variant_of(formats, StepVariants{}));
  };
  return {{},
          scalars_bytes,
          [=](Backend& backend, Formats formats) {
            return backend.loaded_kernel(compiled(backend, formats).prepare, nullptr, formats);
          },
          [=](Backend& backend, const Stage& stage, Formats formats) {
            const void* entry = compiled(backend, formats).sweeps.at(stage.pass);
            return backend.loaded_kernel(entry, &stage.sweep, formats);
          }};
}

}  // namespace fo
