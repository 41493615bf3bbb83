#include "backend/launches.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace fo {
namespace {

// A launch ends once it has this many partial sums (128 MiB).
constexpr i64 kEnoughPartials = 1 << 24;

Tiling tiling_of(const Frame& frame, Space space, const LaunchLimits& limits) {
  const Box box = frame.box_of(space);
  Tiling tiling = limits.cut(box, space == Space::kElements && frame.is_transposed);
  const i64 units = box.matrices * tiling.bands.value * tiling.strips.value;
  tiling.tiles = std::max<i64>(divide_up(units, tiling.units_in_tile), 1);
  return tiling;
}

void add_on_grid(Launch& launch, const PassShape& pass, const Frame& frame, Tiling tiling) {
  tiling.first_partial = launch.partials;
  launch.tilings.push_back(tiling);
  for (const Slot& sum : pass.sums) {
    const SumShape shape(sum, pass.outline.space, frame, tiling);
    if (shape.partials() == 0) continue;
    launch.folds.push_back(
        {launch.partials, shape.count, shape.parts, shape.first, shape.count, 1, sum.fold});
    launch.partials += shape.partials();
  }
}

// Slots that follow each other share a job.
void add_in_order(Launch& launch, const PassShape& pass, const Operands& tensor, i64 tiles,
                  u32 columns) {
  const i64 sums = pass.outline.sums;
  for (i64 j = 0; j < sums; ++j) {
    const Slot& sum = pass.sums[j];
    if (j > 0 && sum.index == pass.sums[j - 1].index + 1 && sum.fold == pass.sums[j - 1].fold) {
      launch.folds.back().count += 1;
    } else {
      const i64 result = i64{sum.index} * columns + tensor.whole_index;
      launch.folds.push_back({launch.partials + j, sums, tiles, result, 1, columns, sum.fold});
    }
  }
  launch.partials += sums * tiles;
}

}  // namespace

Launches plan_launches(const std::vector<Operands>& tensors, const LaunchLimits& limits,
                       const PassShape& pass, u32 columns) {
  const Outline& outline = pass.outline;
  Launches launches;
  Tiling tiling{};
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const Operands& tensor = tensors[index];
    if (outline.is_on_grid) {
      tiling = tiling_of(*tensor.frame, outline.space, limits);
    } else {
      tiling.tiles = outline.space == Space::kTensor ? 1 : tiles_in(tensor.size, limits.tile);
    }
    if (tiling.tiles > limits.tiles) {
      throw std::length_error("a tensor of " + std::to_string(tensor.size) +
                              " elements is over the limit of one launch");
    }
    if (launches.empty() || launches.back().count == limits.tensors ||
        launches.back().tiles + tiling.tiles > limits.tiles ||
        launches.back().partials >= kEnoughPartials) {
      launches.push_back({index});
      if (!pass.sums.empty())
        launches.back().folds.reserve(std::min(tensors.size() - index, limits.tensors));
    }
    Launch& launch = launches.back();
    launch.count += 1;
    launch.tiles += tiling.tiles;
    if (outline.is_on_grid) {
      add_on_grid(launch, pass, *tensor.frame, tiling);
    } else {
      add_in_order(launch, pass, tensor, tiling.tiles, columns);
    }
  }
  return launches;
}

i64 most_partials(const Launches& launches) {
  i64 most = 0;
  for (const Launch& launch : launches) most = std::max(most, launch.partials);
  return most;
}

}  // namespace fo
