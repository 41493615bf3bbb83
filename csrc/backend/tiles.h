// Cutting lists of tensors into tiles, and tiles into launches.
#pragma once

#include <cstddef>
#include <vector>

#include "core/operands.h"

namespace fo {

// `tile` is a power of two. An empty tensor has one tile too, so that it still reports its sums.
constexpr i64 tiles_in(i64 size, i64 tile) {
  return size == 0 ? 1 : (size + tile - 1) >> __builtin_ctzll(tile);
}

struct LaunchLimits {
  i64 tile;  // elements
  std::size_t tensors;
  i64 tiles;
};

// Consecutive whole tensors.
struct Launch {
  std::size_t first;
  std::size_t count;
  i64 tiles;
};

// Throws std::length_error if one tensor alone is over the limit.
std::vector<Launch> plan_launches(const std::vector<Operands>& tensors, const LaunchLimits& limits);

}  // namespace fo
