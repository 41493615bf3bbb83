// A pass over one tile of the grid (see passes/grid.h), in the including file's instruction set.
#pragma once

#include "cpu/run_tile.h"
#include "passes/grid.h"
#include "passes/rule_pass.h"

namespace fo::cpu {
namespace {

template <class Pass, class Variant>
class GridWalk {
 public:
  using Real = typename Variant::Real;
  using Constants = decltype(Pass::template begin<Real>(StepArgs{}, 0));

  // Room for the sums of one unit's columns.
  using Columns =
      double[at_least_one(Pass::kOutputs)][Pass::kSpace == Space::kElements ? kStrip : 1];

  FO_INLINE GridWalk(const StepArgs& args, const GridTile& tile, Columns& down)
      : down_(down),
        tensor_(Pass::template begin<Real>(args, tile.tensor->tensor_index)),
        operands_(*tile.tensor),
        formats_(Variant::formats(tile.formats)),
        tiling_(*tile.tiling),
        box_(tensor_.frame.box_of(Pass::kSpace)) {
    for (int j = 0; j < Pass::kOutputs; ++j) {
      whole_[j] = identity_of(Pass::output(j).fold);
      if (is_sum(j))
        sinks_[j] = sink_of<Pass>(j, tensor_.frame, args.sides, tiling_, tile.partials);
    }
  }

  FO_INLINE void walk(i64 tile) {
    for (i64 index = 0; index < tiling_.units_in_tile; ++index) {
      const Unit unit(tiling_, tile * tiling_.units_in_tile + index);
      if (unit.matrix >= box_.matrices) break;
      walk_unit(unit);
    }
    FO_UNROLL
    for (int j = 0; j < Pass::kOutputs; ++j) {
      if (goes<Pass>(j, Way::kWhole)) sinks_[j].put(Pass::output(j).fold, tile, 0, whole_[j]);
    }
  }

 private:
  static constexpr bool kIsOverElements = Pass::kSpace == Space::kElements;
  static constexpr int kOutputs = at_least_one(Pass::kOutputs);
  // The same in every format and instruction set, so that all add up in one order.
  static constexpr int kBlock = Pass::decodes() ? kScaleBlock : kLine;
  using Block = Lanes<ValueOf<Real>, kBlock, true>;
  using Single = Lanes<Real, 1, true>;

  static FO_INLINE constexpr bool is_sum(int j) { return Pass::output(j).kind == Slot::kSum; }

  FO_INLINE void walk_unit(const Unit& unit) {
    const i64 columns = minimum<i64>(box_.columns - unit.first_column, tiling_.strip);
    const i64 end_row = minimum<i64>(unit.first_row + tiling_.band, box_.rows);
    FO_UNROLL
    for (int j = 0; j < Pass::kOutputs; ++j) {
      if (!goes<Pass>(j, Way::kDown)) continue;
      for (i64 at = 0; at < columns; ++at) down_[j][at] = identity_of(Pass::output(j).fold);
    }
    for (i64 row = unit.first_row; row < end_row; ++row) {
      double sums[kOutputs];
      FO_UNROLL
      for (int j = 0; j < Pass::kOutputs; ++j) sums[j] = identity_of(Pass::output(j).fold);
      const Site site{box_.first.matrix + unit.matrix, box_.first.row + row,
                      box_.first.column + unit.first_column};
      if (!tensor_.idle) walk_row(site, columns, sums);
      FO_UNROLL
      for (int j = 0; j < Pass::kOutputs; ++j) {
        const Fold fold = Pass::output(j).fold;
        if (goes<Pass>(j, Way::kWhole)) whole_[j] = combine_by(fold, whole_[j], sums[j]);
        if (goes<Pass>(j, Way::kAcross)) {
          sinks_[j].put(fold, unit.strip, unit.matrix * box_.rows + row, sums[j]);
        }
      }
    }
    FO_UNROLL
    for (int j = 0; j < Pass::kOutputs; ++j) {
      if (!goes<Pass>(j, Way::kDown)) continue;
      const i64 first = unit.matrix * box_.columns + unit.first_column;
      for (i64 at = 0; at < columns; ++at) {
        sinks_[j].put(Pass::output(j).fold, unit.band, first + at, down_[j][at]);
      }
    }
  }

  // In blocks where the row is contiguous, and otherwise a value at a time.
  FO_INLINE void walk_row(Site site, i64 columns, double* sums) {
    if constexpr (!kIsOverElements) {
      for (i64 at = 0; at < columns; ++at) take_one(site, at, 0, sums);
    } else {
      const Frame& frame = tensor_.frame;
      const i64 first = frame.element_at(site) - frame.begin, size = frame.end - frame.begin;
      for (i64 at = 0; at < columns; ++at) {
        const bool is_aligned =
            !(Pass::decodes() && formats_.has_scales()) || (first + at) % kScaleBlock == 0;
        const i64 end = minimum(columns, size - first);
        if (frame.column_stride == 1 && is_aligned && first + at >= 0 && at + kBlock <= end) {
          if ((at = take_blocks(site, at, end, first, sums)) == columns) break;
        }
        const i64 element = first + at * frame.column_stride;
        if (element >= 0 && element < size) take_one(site, at, element, sums);
      }
    }
  }

  FO_INLINE void take_one(Site site, i64 at, i64 element, double* sums) {
    using Value = Choose<kIsOverElements, Real, double>;
    typename Pass::template Work<Value, 1> work;
    site.column += at;
    if constexpr (kIsOverElements) {
      Pass::template load_elements<Variant>(Single{element, 1}, formats_, operands_.arrays, work);
    }
#pragma GCC unroll 16  // in scalar code too, so that each slot is a constant
    for (int j = 0; j < Pass::kInputs; ++j) {
      work.in[0][j] =
          tensor_.template read<Value>(Pass::input(j), Pass::kSpace, site, operands_.arrays);
    }
    Pass::compute(tensor_, work);
#pragma GCC unroll 16
    for (int j = 0; j < Pass::kOutputs; ++j) {
      const Slot slot = Pass::output(j);
      if (is_sum(j)) {
        double& sum = goes<Pass>(j, Way::kDown) ? down_[j][at] : sums[j];
        sum = fold_into<double>(slot.fold, sum, work.out[0][j]);
      } else {
        const i64 index = tensor_.frame.index_in(slot.space, Pass::kSpace, site);
        tensor_.array_of(slot, operands_.arrays)[index] = static_cast<Real>(work.out[0][j]);
      }
    }
  }

  // Takes whole blocks from column `at` of the strip, and returns the column after the last.
  FO_INLINE i64 take_blocks(Site site, i64 at, i64 end, i64 first, double* sums) {
    using Wide = typename Block::Wide;
    constexpr int kWidth = Math<Wide>::kLanes;
    Tally<Block> tallies[kOutputs];
    FO_UNROLL
    for (int j = 0; j < Pass::kOutputs; ++j) {
      for (Wide& tally : tallies[j].items) tally = splat<Wide>(identity_of(Pass::output(j).fold));
    }
    for (; at + kBlock <= end; at += kBlock) {
      const Block lanes{first + at, kBlock};
      typename Pass::template WorkOf<Block> work;
      Pass::template load_elements<Variant>(lanes, formats_, operands_.arrays, work);
      Pass::template load_inputs<Block::kValues>(tensor_, {site.matrix, site.row, site.column + at},
                                                 work.in);
      Pass::compute(tensor_, work);
      FO_UNROLL
      for (int j = 0; j < Pass::kOutputs; ++j) {
        if (!goes<Pass>(j, Way::kDown)) {
          Pass::add_to(tallies[j], lanes, work, j);
          continue;
        }
        const auto wide = lanes.widen(work.output_values(j), 0);
        FO_UNROLL
        for (int i = 0; i < Block::kWides; ++i) {
          Wide sum;
          __builtin_memcpy(&sum, &down_[j][at + i * kWidth], sizeof(sum));
          sum = fold_into(Pass::output(j).fold, sum, wide[i]);
          __builtin_memcpy(&down_[j][at + i * kWidth], &sum, sizeof(sum));
        }
      }
    }
    FO_UNROLL
    for (int j = 0; j < Pass::kOutputs; ++j) {
      for (int i = 0; i < kLine && !goes<Pass>(j, Way::kDown); ++i) {
        const double lane = Math<Wide>::lane(tallies[j][i / kWidth], i % kWidth);
        sums[j] = combine_by(Pass::output(j).fold, sums[j], lane);
      }
    }
    return at;
  }

  Columns& down_;
  const Constants tensor_;
  const Operands operands_;
  const Formats formats_;
  const Tiling tiling_;
  const Box box_;
  Sink sinks_[kOutputs] = {};
  double whole_[kOutputs] = {};
};

template <class Pass, class Variant>
void run_grid(const StepArgs& args, const GridTile& tile) {
  typename GridWalk<Pass, Variant>::Columns down;
  GridWalk<Pass, Variant>(args, tile, down).walk(tile.index);
}

template <class Pass, class Variant>
constexpr Entry entry_of() {
  if constexpr (Pass::outline().is_on_grid) {
    return {nullptr, run_grid<Pass, Variant>};
  } else if constexpr (Pass::outline().space == Space::kTensor) {
    return {run_once<Pass, Variant>, nullptr};
  } else {
    return {run_tile<Pass, Variant>, nullptr};
  }
}

}  // namespace
}  // namespace fo::cpu
