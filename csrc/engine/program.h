// A program is a rule's step as data: the stages that follow the preparation of each tensor's
// scalars, and where to find their kernels. engine/programs.h has the program of each rule.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <vector>

#include "backend/backend.h"
#include "engine/newton_schulz.h"

namespace fo {

struct Stage {
  enum Action : u8 {
    kPass,      // goes over the elements
    kSum,       // goes over the elements, and sums something over each tensor
    kExchange,  // lets the caller add the sums of other ranks' shards
    kConclude,  // changes each tensor's scalars by its sums, unless kSum could do so at once
    kIterate,   // runs the matrix iteration on the scratch
    kSweep,     // see rules/sweeps.h
  };

  Action action;
  int pass = -1;              // its index in passes/catalog.h, or among a traced rule's sweeps
  u16 reads = 0, writes = 0;  // sets of Roles
  // The rest is for a sweep. Between turns, the caller may add the sums of other ranks' shards.
  int turn = 0;
  SweepKind sweep = {};

  bool goes_over_elements() const {
    return action == kPass || action == kSum ||
           (action == kSweep && sweep.space == Space::kElements);
  }

  // Of one of Operands::arrays. A stage that writes the scratch has it in place of the weights, and
  // one that only reads the scratch has it in place of the gradient.
  u16 role_of(int array) const {
    if (array == kInput) return reads & ~writes & kScratch ? kScratch : kGradient;
    if (array == kOutput && writes & kScratch) return kScratch;
    if (array >= kFirstState) return buffer_role((array - kFirstState) % kMaxStates);
    return array == kAverage ? kAverages : kWeights;
  }
};

// What a program with a kIterate stage adds to its options for each shape of matrix.
struct Iteration {
  void (*fit_to)(Options& options, i64 rows, i64 columns, const NewtonSchulz& iteration);
};

struct Program {
  std::vector<Stage> stages;
  u32 scalars_bytes;  // the size of one tensor's TensorScalars
  // For a traced rule these compile, so they need the GIL and may throw.
  std::function<Kernel(Backend&, Formats)> prepare_kernel;
  std::function<Kernel(Backend&, const Stage&, Formats)> pass_kernel;
  // If it has one, it runs in waves: see engine/waves.h.
  std::optional<Iteration> iteration = {};
  // A bit for each of the rule's buffers that a parameter with this program has.
  u8 buffers = 0xff;
  // For each side space, how many sums and how many kept arrays the sweeps have.
  int sums[kSideSpaces] = {}, kept[kSideSpaces] = {};
  bool has_sides = false;

  // `outputs` are the sweep's slots. `states` is the rule's kStates.
  void add_sweep(int pass, int turn, Space space, bool is_on_grid, u16 reads, u16 writes,
                 const std::vector<Slot>& outputs, int states);

  bool has(Stage::Action action) const {
    return std::any_of(stages.begin(), stages.end(),
                       [&](const Stage& stage) { return stage.action == action; });
  }
};

}  // namespace fo
