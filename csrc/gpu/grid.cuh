// A pass on the grid (see passes/grid.h). Up to a warp of threads shares a unit: they stand side
// by side, with kGridColumns columns each, and walk down its rows. So a column's sum stays in one
// thread's registers, and a row's needs only shuffles.
#pragma once

#include "gpu/kernels.cuh"
#include "passes/grid.h"
#include "passes/rule_pass.h"

namespace fo::gpu {

// One thread's columns of one row, for reading only (see formats/storage.h). kPlain promises that
// all exist, and are consecutive and aligned.
template <class Real, bool kPlain>
struct RowLanes {
  using Value = Real;
  using Bits = u32;
  static constexpr int kValues = kGridColumns, kScales = kValues, kValuesPerScale = 1;

  i64 first, stride;
  u32 present;  // a bit for each lane
  int used;     // no thread of the block has any later lane

  template <class T>
  FO_INLINE Pack<T, kValues> read(const void* array) const {
    if constexpr (kPlain) {
      return Lanes<Real, kValues, 1, true>{first, kValues}.template read<T>(array);
    } else {
      Pack<T, kValues> pack{};
      FO_UNROLL
      for (int i = 0; i < kValues; ++i) {
        if (i >= used) break;
        pack[i] = present >> i & 1 ? static_cast<const T*>(array)[first + i * stride] : T{};
      }
      return pack;
    }
  }

  FO_INLINE Pack<u32, kValues> read_bytes(const void* array) const {
    const Pack<u8, kValues> bytes = read<u8>(array);
    Pack<u32, kValues> words;
    FO_UNROLL
    for (int i = 0; i < kValues; ++i) words[i] = bytes[i];
    return words;
  }

  FO_INLINE Pack<u32, kValues> read_nibbles(const void* array) const {
    Pack<u32, kValues> codes;
    FO_UNROLL
    for (int i = 0; i < kValues; ++i) {
      const u64 at = first + (kPlain ? i : i * stride);
      const u32 pair = kPlain || present >> i & 1 ? static_cast<const u8*>(array)[at / 2] : 0;
      codes[i] = pair >> at % 2 * 4 & 15;
    }
    return codes;
  }

  FO_INLINE Pack<u32, kScales> read_scales(const void* array) const {
    Pack<u32, kScales> scales;
    FO_UNROLL
    for (int i = 0; i < kScales; ++i) {
      const u64 block = static_cast<u64>(kPlain ? first : first + i * stride) / kScaleBlock;
      scales[i] = kPlain || present >> i & 1 ? static_cast<const u16*>(array)[block] : 0;
    }
    return scales;
  }
};

// Combines the sums of `width` neighbouring threads, and gives each of them the result.
__device__ __forceinline__ double combine_across(Fold fold, double sum, int width) {
  FO_UNROLL
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    if (distance < width) sum = combine_by(fold, sum, vendor::shuffle_xor(sum, distance));
  }
  return sum;
}

// Every thread of the block walks equally many rows, for the shuffles. `whole` takes its sums of
// the whole tensor.
template <class Pass, class Variant, bool kPlain, class Constants>
__device__ __forceinline__ void walk_unit(const Constants& tensor, Formats formats,
                                          void* const* arrays, const Tiling& tiling,
                                          const Unit& unit, double* partials, double* whole) {
  using Real = typename Variant::Real;
  constexpr Space kSpace = Pass::kSpace;
  constexpr bool kIsOverElements = kSpace == Space::kElements;
  using Value = Choose<kIsOverElements, Real, double>;
  constexpr int kInputs = at_least_one(Pass::kInputs), kOutputs = at_least_one(Pass::kOutputs);
  constexpr int kRows = kPlain ? grid_rows_at_once(Pass::outline(), Variant::kParamBytes) : 1;

  const Frame& frame = tensor.frame;
  const Box box = frame.box_of(kSpace);
  const int width = tiling.strip / kGridColumns, lane = threadIdx.x & (width - 1);
  const bool has_unit = unit.matrix < box.matrices;
  const i64 column = unit.first_column + (kPlain ? lane * kGridColumns : lane);
  const int spacing = kPlain ? 1 : width;
  const int used = kPlain || width > 1 ? kGridColumns : static_cast<int>(box.columns);
  u32 columns = 0;
  FO_UNROLL
  for (int i = 0; i < kGridColumns; ++i) {
    if (i >= used) break;
    columns |= u32{has_unit && column + (kPlain ? 0 : i * spacing) < box.columns} << i;
  }

  // A plain load has no condition, so a thread with nothing to load goes to the tensor's start.
  const Site top = kPlain && !columns ? Site{}
                                      : Site{box.first.matrix + unit.matrix, box.first.row,
                                             box.first.column + column};
  const auto site_at = [&](i64 row, int i) {
    return Site{top.matrix, top.row + row, top.column + i * spacing};
  };
  const auto is_by_row = [](Slot slot) { return kIsOverElements && slot.space == Space::kRows; };
  const u32 active = tensor.idle ? 0 : columns;
  const i64 top_element = kIsOverElements ? frame.element_at(top) - frame.begin : 0;

  Value of_columns[kGridColumns][kInputs] = {};
  double down[kOutputs][kGridColumns] = {};
  Sink sinks[kOutputs];
  FO_UNROLL
  for (int i = 0; i < kGridColumns; ++i) {
    if (i >= used) break;
    FO_UNROLL
    for (int j = 0; j < Pass::kInputs; ++j) {
      const Slot slot = Pass::input(j);
      const bool is_read = !is_by_row(slot) && active >> i & 1;
      of_columns[i][j] =
          is_read ? tensor.template read<Value>(slot, kSpace, site_at(0, i), arrays) : Value{};
    }
    FO_UNROLL
    for (int j = 0; j < Pass::kOutputs; ++j) down[j][i] = identity_of(Pass::output(j).fold);
  }
  FO_UNROLL
  for (int j = 0; j < Pass::kOutputs; ++j) {
    if (goes<Pass>(j, Way::kAcross)) {
      sinks[j] = sink_of<Pass>(j, frame, tensor.sides, tiling, partials);
    }
  }

#pragma unroll 1
  for (int step = 0; step < (kIsOverElements ? tiling.band : 1); step += kRows) {
    typename Pass::template Work<Value, kGridColumns> work[kRows];
    u32 present[kRows];
    const auto row_at = [&](int u) { return unit.first_row + (step + u) * tiling.interleave; };
    const auto has_row = [&](int u) { return step + u < tiling.band && row_at(u) < box.rows; };
    FO_UNROLL
    for (int u = 0; u < kRows; ++u) {
      const i64 row = has_row(u) ? row_at(u) : 0;
      present[u] = has_row(u) ? active : 0;
      if constexpr (kIsOverElements) {
        const i64 first = top_element + row * frame.row_stride;
        const i64 stride = spacing * frame.column_stride;
        FO_UNROLL
        for (int i = 0; i < (kPlain ? 0 : kGridColumns); ++i) {
          if (i >= used) break;
          const u64 element = first + i * stride;
          if (element >= static_cast<u64>(frame.end - frame.begin)) present[u] &= ~(1u << i);
        }
        const RowLanes<Real, kPlain> lanes{first, stride, present[u], used};
        Pass::template load_elements<Variant>(lanes, formats, arrays, work[u]);
        constexpr int kAhead = kPlain ? kRows * grid_batches_ahead(Pass::outline()) : 0;
        if (kAhead > 0 && has_row(u + kAhead)) {
          const i64 ahead = first + kAhead * tiling.interleave * frame.row_stride;
          if (Pass::kReads & kGradient)
            vendor::prefetch(arrays[kInput], ahead * size_of(formats.input));
          if (Pass::kReads & kWeights)
            vendor::prefetch(arrays[kOutput], ahead * size_of(formats.output));
        }
      }
      FO_UNROLL
      for (int j = 0; j < Pass::kInputs; ++j) {
        const Slot slot = Pass::input(j);
        const Value of_row =
            is_by_row(slot) && present[u]
                ? tensor.template read<Value>(slot, kSpace, site_at(row, 0), arrays)
                : Value{};
        FO_UNROLL
        for (int i = 0; i < kGridColumns; ++i) {
          work[u].in[i][j] = is_by_row(slot) ? of_row : of_columns[i][j];
        }
      }
    }

    FO_UNROLL
    for (int u = 0; u < kRows; ++u) {
      double across[kOutputs];
      FO_UNROLL
      for (int j = 0; j < Pass::kOutputs; ++j) across[j] = identity_of(Pass::output(j).fold);
      const auto take = [&](int i) {
        Pass::compute_one(tensor, work[u], i);
        FO_UNROLL
        for (int j = 0; j < Pass::kOutputs; ++j) {
          const Slot slot = Pass::output(j);
          const double value = work[u].out[i][j];
          if (slot.kind != Slot::kSum) {
            tensor.array_of(slot, arrays)[frame.index_in(slot.space, kSpace, site_at(0, i))] =
                value;
            continue;
          }
          double& sum = goes<Pass>(j, Way::kDown)     ? down[j][i]
                        : goes<Pass>(j, Way::kAcross) ? across[j]
                                                      : whole[j];
          sum = slot.fold == Fold::kAddSquares ? fma(value, value, sum)
                                               : combine_by(slot.fold, sum, value);
        }
      };
      if (present[u]) {
        FO_UNROLL
        for (int i = 0; i < kGridColumns; ++i) {
          if (i >= used) break;
          if (kPlain || present[u] >> i & 1) take(i);
        }
      }
      FO_UNROLL
      for (int j = 0; j < Pass::kOutputs; ++j) {
        if (!goes<Pass>(j, Way::kAcross)) continue;
        const Fold fold = Pass::output(j).fold;
        const double sum = combine_across(fold, across[j], width);
        if (lane == 0 && has_unit && has_row(u)) {
          sinks[j].put(fold, unit.strip, unit.matrix * box.rows + row_at(u), sum);
        }
      }
    }
  }

  FO_UNROLL
  for (int j = 0; j < Pass::kOutputs; ++j) {
    if (!goes<Pass>(j, Way::kDown)) continue;
    const Sink sink = sink_of<Pass>(j, frame, tensor.sides, tiling, partials);
    FO_UNROLL
    for (int i = 0; i < kGridColumns; ++i) {
      if (i >= used) break;
      const i64 index = unit.matrix * box.columns + column + i * spacing;
      if (columns >> i & 1) sink.put(Pass::output(j).fold, unit.band, index, down[j][i]);
    }
  }
}

template <class Pass, class Variant>
__device__ __forceinline__ void run_grid(const StepArgs& args, const TensorTable& table) {
  constexpr int kWarps = kThreads / kWarp, kOutputs = at_least_one(Pass::kOutputs);
  const TableEntry<arrays_used<Variant>(Pass::outline()), true> entry(
      table, find_tensor(table, blockIdx.x));
  const u32 tile = blockIdx.x - entry.head.first_tile;
  const Tiling tiling = entry.tiling(table);
  const Formats formats = Variant::formats(table.formats);
  const auto tensor = Pass::template begin<typename Variant::Real>(args, entry.head.tensor_index);
  const Frame& frame = tensor.frame;

  double whole[kOutputs];
  FO_UNROLL
  for (int j = 0; j < Pass::kOutputs; ++j) whole[j] = identity_of(Pass::output(j).fold);
  const bool is_plain = Pass::kSpace == Space::kElements && frame.is_row_major &&
                        frame.columns % kGridColumns == 0 && entry.is_aligned && entry.size > 0 &&
                        entry.size == frame.matrices * frame.rows * frame.columns;
  const int own = threadIdx.x >> (bit_length(tiling.strip / kGridColumns) - 1);
  const Unit unit(tiling, i64{tile} * tiling.units_in_tile + own);
  if (!is_plain) {
    walk_unit<Pass, Variant, false>(tensor, formats, entry.arrays, tiling, unit, table.partials,
                                    whole);
  } else if constexpr (Pass::kSpace == Space::kElements) {
    walk_unit<Pass, Variant, true>(tensor, formats, entry.arrays, tiling, unit, table.partials,
                                   whole);
  }

  __shared__ double of_warp[kOutputs][kWarps];
  FO_UNROLL
  for (int j = 0; j < Pass::kOutputs; ++j) {
    if (!goes<Pass>(j, Way::kWhole)) continue;
    const Fold fold = Pass::output(j).fold;
    const double sum = combine_across(fold, whole[j], kWarp);
    if (threadIdx.x % kWarp == 0) of_warp[j][threadIdx.x / kWarp] = sum;
    __syncthreads();
    const double total = combine_across(fold, of_warp[j][threadIdx.x % kWarps], kWarps);
    if (threadIdx.x == 0) {
      sink_of<Pass>(j, frame, args.sides, tiling, table.partials).put(fold, tile, 0, total);
    }
  }
}

template <class Pass, class Variant>
__device__ __forceinline__ void run_block(const typename Pass::Args& args,
                                          const TensorTable& table) {
  static_assert(sizeof(args) + sizeof(table) <= vendor::kArgumentBytes);
  if constexpr (Pass::outline().is_on_grid) {
    run_grid<Pass, Variant>(args, table);
  } else if constexpr (Pass::outline().space == Space::kTensor) {
    run_once<Pass, Variant>(args, table);
  } else {
    run_tile<Pass, Variant>(args, table);
  }
}

// One block per tile.
template <class Pass, class Variant>
__global__ void FO_LAUNCH_BOUNDS(kThreads, (kMinBlocks<Pass, Variant>))
    pass_kernel(const FO_KERNEL_ARGUMENT typename Pass::Args args,
                const FO_KERNEL_ARGUMENT TensorTable table) {
  vendor::await_previous_kernel();
  run_block<Pass, Variant>(args, table);
}

}  // namespace fo::gpu
