// A pass over tiles in the order of memory, the fold of its sums, and a step's per-tensor
// preparation.
#pragma once

#include "gpu/lanes.cuh"
#include "gpu/tables.h"
#include "passes/average.h"
#include "passes/pass.h"
#include "passes/prepare.h"

namespace fo::gpu {

// Combines every thread's sums in a fixed order. Thread 0 ends up with the result.
template <class Pass, int kBlockThreads>
__device__ __forceinline__ void combine_block(const typename Pass::Args& args, double* sums) {
  constexpr int kWarps = kBlockThreads / kWarp;
  __shared__ double of_warp[kSumsOf<Pass>][kWarps];
  const auto combine_lanes = [&](int k, int lanes) {
    FO_UNROLL
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      sums[k] = Pass::combine(args, k, sums[k], vendor::shuffle_xor(sums[k], distance));
    }
  };

  FO_UNROLL
  for (int k = 0; k < kSumsOf<Pass>; ++k) {
    combine_lanes(k, kWarp);
    if (threadIdx.x % kWarp == 0) of_warp[k][threadIdx.x / kWarp] = sums[k];
  }
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  FO_UNROLL
  for (int k = 0; k < kSumsOf<Pass>; ++k) {
    sums[k] = of_warp[k][threadIdx.x % kWarps];
    combine_lanes(k, kWarps);
  }
}

__device__ __forceinline__ int find_tensor(const TensorTable& table, u32 tile) {
  int low = 0;
  for (int high = table.count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (table.words[middle].head.first_tile <= tile ? low : high) = middle;
  }
  return low;
}

// What the table has for one tensor.
template <u32 kUsed, bool kHasTiling>
struct TableEntry {
  int index, next_word;
  TensorTable::Head head;
  i64 size;
  void* arrays[kMaxArrays] = {};
  bool is_aligned;

  __device__ __forceinline__ TableEntry(const TensorTable& table, int index) : index(index) {
    head = table.words[index].head;
    next_word = table.record(index, TensorTable::words_for(kUsed, kHasTiling));
    size = table.words[next_word++].size;
    u64 address_bits = 0;
    FO_UNROLL
    for (int k = 0; k < kMaxArrays; ++k) {
      if (kUsed >> k & 1) arrays[k] = table.words[next_word++].array;
      address_bits |= reinterpret_cast<u64>(arrays[k]);
    }
    is_aligned = address_bits % 16 == 0;
  }

  __device__ __forceinline__ Tiling tiling(const TensorTable& table) const {
    Pack<i64, TensorTable::kTilingWords> words;
    FO_UNROLL
    for (int i = 0; i < TensorTable::kTilingWords; ++i) words[i] = table.words[next_word + i].size;
    return bit_cast<Tiling>(words);
  }
};

template <class Pass, class Variant, class Lanes, class Constants>
__device__ __forceinline__ void run_with_any_average(const Lanes& lanes, const Constants& tensor,
                                                     Formats formats, void* const* arrays,
                                                     Tally<Lanes>* tallies) {
  [[maybe_unused]] const bool has_average = arrays[kAverage] && !tensor.idle;
  if constexpr (Pass::outline().averages()) {
    if (has_average) {
      lanes.template prefetch<typename Variant::Real>(arrays[kAverage]);
      if (tensor.starts_average) start_average<Variant>(lanes, formats, arrays);
    }
  }
  Pass::template run<Variant>(lanes, tensor, formats, arrays, tallies);
  if constexpr (Pass::outline().averages()) {
    if (!has_average) return;
    advance_average<Variant>(lanes, formats, arrays, tensor.average_share,
                             tensor.average_is_nearer);
  }
}

template <class Pass, class Variant>
__device__ __forceinline__ void run_tile(const typename Pass::Args& args,
                                         const TensorTable& table) {
  using Real = typename Variant::Real;
  constexpr Outline kOutline = Pass::outline();
  constexpr int kSize = tile_of<Variant>(kOutline);
  constexpr int kChunk = share_of<Variant>(kOutline).chunk;
  using Plain = Lanes<Real, kChunk, share_of<Variant>(kOutline).chunks, true>;
  // A pass that finds each element's row and column needs many registers, so it takes a chunk at a
  // time.
  using Ragged = Lanes<Real, kChunk, kOutline.has_inputs ? 1 : Plain::kRuns, false>;

  const TableEntry<arrays_used<Variant>(kOutline), false> entry(table,
                                                                find_tensor(table, blockIdx.x));
  const TensorTable::Head head = entry.head;
  const i64 size = entry.size;
  void* const* arrays = entry.arrays;
  const i64 begin = i64{blockIdx.x - head.first_tile} * kSize;
  const int count = size - begin < kSize ? static_cast<int>(size - begin) : kSize;
  const int mine = threadIdx.x * kChunk;
  const Formats formats = Variant::formats(table.formats);
  const auto constants = Pass::template begin<Real>(args, head.tensor_index);
  Tallies<Pass, Plain> tallies(args);
  if (!constants.idle || kOutline.takes_statistics) {
    // The plain path knows no average. With one, Adam on narrow moments spills registers there, and
    // is 12% slower even for tensors that have none.
    constexpr int kRound = kThreads * Plain::kValues;
    bool is_plain = count >= kRound && entry.is_aligned && !arrays[kAverage];
    if constexpr (kOutline.has_inputs) is_plain &= Pass::has_runs_of(kChunk, constants);
    // The whole rounds take that path, and any rest of the tile takes the ragged one.
    int done = 0;
    if (is_plain) {
#pragma unroll 1
      do {
        Pass::template run<Variant>(Plain{begin + done + mine, count - done - mine}, constants,
                                    formats, arrays, tallies.of);
      } while (kSize > kRound && (done += kRound) + kRound <= count);
    }
    if (kSize > kRound || !is_plain) {
#pragma unroll 1
      for (int round = 0; round < kSize / (kThreads * Ragged::kValues); ++round) {
        const int at = done + mine + round * kThreads * Ragged::kValues;
        if (at - at % (kWarp * kChunk) >= count) break;  // whole warps, for block_max
        run_with_any_average<Pass, Variant>(Ragged{begin + at, count - at}, constants, formats,
                                            arrays, tallies.of);
      }
    }
  }

  if constexpr (kSumsOf<Pass> > 0) {
    double sums[kSumsOf<Pass>];
    FO_UNROLL
    for (int k = 0; k < kSumsOf<Pass>; ++k) sums[k] = tallies.total(args, k);
    combine_block<Pass, kThreads>(args, sums);
    if (threadIdx.x != 0) return;
    const i64 tile = table.first_tile + blockIdx.x;
    FO_UNROLL
    for (int k = 0; k < kSumsOf<Pass>; ++k) table.partials[tile * kSumsOf<Pass> + k] = sums[k];
    if (!kOutline.is_of_rule && begin + count == size) {
      const i64 earlier = blockIdx.x - head.first_tile;
      table.spans[entry.index] = {tile - earlier, earlier + 1, head.tensor_index};
    }
  }
}

// One thread per tensor.
template <class Pass, class Variant>
__device__ __forceinline__ void run_once(const StepArgs& args, const TensorTable& table) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= table.count) return;
  const TableEntry<arrays_used<Variant>(Pass::outline()), false> entry(table, index);
  Pass::template run_once<typename Variant::Real>(args, entry.head.tensor_index, entry.arrays);
}

// Ends a norm. One block per span, or with no spans one block for all `tiles`.
template <class Pass>
__global__ void __launch_bounds__(kFoldThreads)
    finish_kernel(const FO_KERNEL_ARGUMENT typename Pass::Args args, const double* partials,
                  const Span* spans, i64 tiles) {
  vendor::admit_next_kernel();
  vendor::await_previous_kernel();
  const Span span = spans ? spans[blockIdx.x] : Span{0, tiles, 0};
  double sum = Pass::identity(args, 0);
#pragma unroll 8
  for (i64 tile = threadIdx.x; tile < span.tiles; tile += kFoldThreads) {
    sum = Pass::combine(args, 0, sum, partials[span.first_tile + tile]);
  }
  combine_block<Pass, kFoldThreads>(args, &sum);
  if (threadIdx.x == 0) Pass::finish(args, span.tensor_index, &sum);
}

template <class Rule>
__device__ __forceinline__ void prepare_tensor(const StepArgs& args, const PrepareTable& table) {
  static_assert(sizeof(args) + sizeof(table) <= vendor::kArgumentBytes);
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= table.count) return;
  const PrepareTable::Tensor tensor = table.tensors[index];
  Options options = table.options[tensor.options];
  FO_UNROLL
  for (int i = 0; i < kMaxOptions; ++i) {
    if (i == tensor.own_option) options[i].bits = tensor.own_bits;
  }
  prepare<Rule>(args, options, table.formats,
                {tensor.step, tensor.id, tensor.averaged, tensor.tensor_index});
}

// One thread per tensor.
template <class Rule>
__global__ void prepare_kernel(const FO_KERNEL_ARGUMENT StepArgs args,
                               const FO_KERNEL_ARGUMENT PrepareTable table) {
  vendor::admit_next_kernel();
  vendor::await_previous_kernel();
  prepare_tensor<Rule>(args, table);
}

}  // namespace fo::gpu
