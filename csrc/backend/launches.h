// Cutting a pass over many tensors into tiles, and the tiles into launches.
#pragma once

#include <cstddef>
#include <vector>

#include "passes/grid.h"
#include "passes/pass.h"

namespace fo {

constexpr i64 divide_up(i64 count, i64 each) { return (count + each - 1) / each; }

// `tile` is a power of two. An empty tensor has one tile too, so that it still reports its sums.
constexpr i64 tiles_in(i64 size, i64 tile) {
  return size == 0 ? 1 : (size + tile - 1) >> __builtin_ctzll(tile);
}

struct LaunchLimits {
  i64 tile;  // elements, for a pass in the order of memory
  std::size_t tensors;
  i64 tiles;
  // For a pass on the grid: sets the members of a Tiling from `strips` to `units_in_tile`.
  Tiling (*cut)(const Box& box, bool is_transposed) = nullptr;
};

// What the host knows of one of a rule's passes.
struct PassShape {
  Outline outline;
  std::vector<Slot> sums;
};

// Consecutive whole tensors, and the folds that put their partial sums into a rule's slots. In the
// order of memory, each tile has a partial sum of each slot.
struct Launch {
  std::size_t first, count = 0;
  i64 tiles = 0, partials = 0;
  std::vector<Tiling> tilings = {};  // on the grid, one for each tensor
  std::vector<FoldJob> folds = {};
};

using Launches = std::vector<Launch>;

// `columns` is Sides::tensors. Throws std::length_error if one tensor alone is over the limit.
Launches plan_launches(const std::vector<Operands>& tensors, const LaunchLimits& limits,
                       const PassShape& pass = {}, u32 columns = 0);

// The doubles of workspace that the launches need, one after another.
i64 most_partials(const Launches& launches);

}  // namespace fo
