// A program is a rule's step as data: its stages, its exchanges, and where to find their kernels.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <vector>

#include "backend/backend.h"
#include "engine/newton_schulz.h"

namespace fo {

// What the ranks that share a tensor do between two stages. See rules/passes.h.
enum class Exchange : u8 { kSums, kMatrices };

// One pass of a rule, with its place in the program.
struct Stage {
  // As rules/passes.h describes them.
  Space space;
  bool is_on_grid;
  u16 reads, writes;
  std::vector<Slot> inputs, outputs;

  // Indices in passes/catalog.h, or among a traced rule's entry points.
  int pass, pass_with_statistics;
  int turn = 0;            // how many exchanges come before it
  bool is_owners = false;  // whether the next exchange takes its place
  bool follows_products = false;

  // With `first_statistic`, the pass puts the statistics into the tensor's slots from that one.
  PassShape shape(std::optional<int> first_statistic = {}) const;
};

// What may stand in for a program's only stage on the CPU: see WeightsOf in rules/passes.h.
struct Halves {
  Stage weights, state;
  bool (*can_take)(const Options&);
};

struct Program {
  u32 scalars_bytes;  // the size of one tensor's TensorScalars
  // For a traced rule these compile, so they need the GIL and may throw.
  std::function<Kernel(Backend&, Formats)> prepare_kernel;
  std::function<Kernel(Backend&, int pass, Outline, Formats)> pass_kernel;

  std::vector<Stage> stages = {};
  std::vector<Exchange> exchanges = {};
  std::optional<Halves> halves = {};
  // Whether it orthogonalises, and so runs in waves (engine/waves.h).
  bool iterates = false;
  // Whether it sees a tensor as one matrix, whose rows are the first dimension.
  bool flattens = false;

  // These follow from the stages. For each side space, how many sums and kept slots they have.
  int sums[kSideSpaces] = {}, kept[kSideSpaces] = {};
  bool needs_frames = false;
  // A bit for each of the rule's buffers that a parameter with this program has.
  u8 buffers = 0;

  void add(Stage stage);
  void add(Exchange exchange);

  // Of one that iterates: whether any pass but the owner's needs to know where each matrix ends.
  bool looks_at_matrices() const {
    return needs_frames || sums[static_cast<int>(Space::kTensor)] > 1;
  }

  // Each sum that is taken before that exchange and after the last, with the space of its stage.
  std::vector<std::pair<Space, Slot>> sums_before(int exchange) const;
};

}  // namespace fo
