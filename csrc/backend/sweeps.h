// Cutting a sweep over many tensors into launches, each with the folds that follow it.
#pragma once

#include "backend/backend.h"
#include "passes/grid.h"

namespace fo {

struct SweepLimits {
  i64 tile;  // elements, for a sweep in the order of memory
  std::size_t tensors;
  i64 enough_tiles;  // a launch that has this many takes no further tensor
  // For a sweep on the grid: sets the members of a Tiling from `strips` to `units_in_tile`.
  Tiling (*cut)(const Box& box, bool is_transposed);
};

// Consecutive whole tensors. In the order of memory, each tile has a partial sum of each slot.
struct SweepLaunch {
  std::size_t first;
  std::vector<Tiling> tilings;  // one for each tensor; off the grid only `tiles` is set
  std::vector<FoldJob> folds;
  i64 tiles = 0, partials = 0;
};

std::vector<SweepLaunch> plan_sweep(const Job& job, const SweepLimits& limits);

// The doubles of workspace that the launches need, one after another.
i64 most_partials(const std::vector<SweepLaunch>& launches);

constexpr i64 divide_up(i64 count, i64 each) { return (count + each - 1) / each; }

}  // namespace fo
