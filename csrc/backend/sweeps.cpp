#include "backend/sweeps.h"

#include <algorithm>

#include "backend/tiles.h"

namespace fo {
namespace {

// A launch ends once it has this many partial sums (128 MiB).
constexpr i64 kEnoughPartials = 1 << 24;

Tiling add_on_grid(SweepLaunch& launch, const SweepKind& kind, const Frame& frame,
                   const SweepLimits& limits) {
  const Box box = frame.box_of(kind.space);
  Tiling tiling = limits.cut(box, kind.space == Space::kElements && frame.is_transposed);
  const i64 units = box.matrices * tiling.bands.value * tiling.strips.value;
  tiling.tiles = std::max<i64>(divide_up(units, tiling.units_in_tile), 1);
  tiling.first_partial = launch.partials;
  for (const Slot& sum : kind.sums) {
    const SumShape shape(sum, kind.space, frame, tiling);
    if (shape.partials() == 0) continue;
    launch.folds.push_back(
        {launch.partials, shape.count, shape.parts, shape.first, shape.count, sum.fold});
    launch.partials += shape.partials();
  }
  return tiling;
}

Tiling add_in_order(SweepLaunch& launch, const SweepKind& kind, const Operands& tensor,
                    const SweepLimits& limits) {
  Tiling tiling{};
  tiling.tiles = tiles_in(tensor.size, limits.tile);
  const i64 sums = kind.sums.size();
  for (i64 j = 0; j < sums; ++j) {
    const Slot& sum = kind.sums[j];
    launch.folds.push_back({launch.partials + j, sums, tiling.tiles,
                            tensor.frame->first_sum(sum.space, sum.index), 1, sum.fold});
  }
  launch.partials += sums * tiling.tiles;
  return tiling;
}

}  // namespace

std::vector<SweepLaunch> plan_sweep(const Job& job, const SweepLimits& limits) {
  const SweepKind& kind = *job.kernel.sweep;
  const std::vector<Operands>& tensors = job.batch->tensors;
  std::vector<SweepLaunch> launches;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    if (launches.empty() || launches.back().tilings.size() == limits.tensors ||
        launches.back().partials >= kEnoughPartials ||
        launches.back().tiles >= limits.enough_tiles) {
      launches.push_back({index, {}, {}});
      launches.back().tilings.reserve(std::min(tensors.size() - index, limits.tensors));
    }
    SweepLaunch& launch = launches.back();
    launch.tilings.push_back(kind.is_on_grid
                                 ? add_on_grid(launch, kind, *tensors[index].frame, limits)
                                 : add_in_order(launch, kind, tensors[index], limits));
    launch.tiles += launch.tilings.back().tiles;
  }
  return launches;
}

i64 most_partials(const std::vector<SweepLaunch>& launches) {
  i64 most = 0;
  for (const SweepLaunch& launch : launches) most = std::max(most, launch.partials);
  return most;
}

}  // namespace fo
