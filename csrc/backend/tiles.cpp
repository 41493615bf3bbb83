#include "backend/tiles.h"

#include <stdexcept>
#include <string>

namespace fo {

std::vector<Launch> plan_launches(const std::vector<Operands>& tensors,
                                  const LaunchLimits& limits) {
  std::vector<Launch> launches;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const i64 tiles = tiles_in(tensors[index].size, limits.tile);
    if (tiles > limits.tiles) {
      throw std::length_error("a tensor of " + std::to_string(tensors[index].size) +
                              " elements is over the limit of " +
                              std::to_string(limits.tiles * limits.tile));
    }
    if (launches.empty() || launches.back().count == limits.tensors ||
        launches.back().tiles + tiles > limits.tiles) {
      launches.push_back({index, 0, 0});
    }
    launches.back().count += 1;
    launches.back().tiles += tiles;
  }
  return launches;
}

}  // namespace fo
