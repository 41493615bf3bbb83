// Instantiates the kernels for every entry of the catalog.
#include "gpu/grid.cuh"
#include "gpu/kernels.h"

namespace fo::gpu {
namespace {

template <class Pass, class... Variant>
PassKernels kernels_of(List<Variant...>) {
  constexpr Outline kOutline = Pass::outline();
  const void* finish = nullptr;
  if constexpr (kOutline.sums > 0 && !kOutline.is_of_rule) {
    finish = reinterpret_cast<const void*>(finish_kernel<Pass>);
  }
  return {{{reinterpret_cast<const void*>(pass_kernel<Pass, Variant>), finish,
            arrays_used<Variant>(kOutline), tile_of<Variant>(kOutline)}...}};
}

template <class... Pass>
const PassKernels& find_pass(int index, List<Pass...>) {
  static const PassKernels table[] = {kernels_of<Pass>(typename Pass::Variants{})...};
  return table[index];
}

template <class... Rule>
const void* find_rule(int index, List<Rule...>) {
  static const void* const table[] = {reinterpret_cast<const void*>(prepare_kernel<Rule>)...};
  return table[index];
}

// One thread.
__global__ void judge_kernel(const FO_KERNEL_ARGUMENT JudgeArgs args) {
  vendor::admit_next_kernel();
  vendor::await_previous_kernel();
  judge(args);
}

__global__ void formula_kernel(const FO_KERNEL_ARGUMENT Formula formula) {
  vendor::admit_next_kernel();
  vendor::await_previous_kernel();
  evaluate(formula);
}

// One thread per item.
template <class Item>
__global__ void place_kernel(const FO_KERNEL_ARGUMENT StepArgs args,
                             const FO_KERNEL_ARGUMENT ItemTable<Item> table) {
  static_assert(sizeof(args) + sizeof(table) <= vendor::kArgumentBytes);
  vendor::admit_next_kernel();
  vendor::await_previous_kernel();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= table.count) return;
  if constexpr (kSame<Item, Frame>) {
    frame_at(args, table.items[index].tensor_index) = table.items[index];
  } else {
    place_shard(args, table.items[index]);
  }
}

// Folds a rule's partial sums. Neighbouring threads have neighbouring results.
__global__ void __launch_bounds__(kThreads)
    sums_kernel(const FO_KERNEL_ARGUMENT Sides sides, const double* partials,
                const FO_KERNEL_ARGUMENT ItemTable<FoldItem> table) {
  static_assert(sizeof(sides) + sizeof(partials) + sizeof(table) <= vendor::kArgumentBytes);
  vendor::await_previous_kernel();
  int low = 0;
  for (int high = table.count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (table.items[middle].first_block <= blockIdx.x ? low : high) = middle;
  }
  const auto [job, first_block, slices] = table.items[low];
  const int results = kThreads / slices, slice = threadIdx.x / results;
  const i64 result = i64{blockIdx.x - first_block} * results + threadIdx.x % results;
  double sum = identity_of(job.fold);
  if (result < job.count) {
#pragma unroll 8
    for (i64 part = slice; part < job.parts; part += slices) {
      sum = combine_by(job.fold, sum, partials[job.first_partial + result + part * job.stride]);
    }
  }

  __shared__ double of_thread[kThreads];
  for (int half = kThreads / 2; half >= results; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) of_thread[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < half) sum = combine_by(job.fold, sum, of_thread[threadIdx.x + half]);
  }
  if (slice == 0 && result < job.count) {
    Sink{sides.sums + job.first_result, 0, sides.adds_up}.put(job.fold, 0, result * job.pitch, sum);
  }
}

}  // namespace

const PassKernels& pass_kernels(int pass) { return find_pass(pass, GpuPasses{}); }
const void* rule_prepare_kernel(int rule) { return find_rule(rule, Rules{}); }
const void* judge_step_kernel() { return reinterpret_cast<const void*>(judge_kernel); }
const void* evaluate_formula_kernel() { return reinterpret_cast<const void*>(formula_kernel); }
const void* place_shards_kernel() {
  return reinterpret_cast<const void*>(place_kernel<ShardPlace>);
}
const void* place_frames_kernel() { return reinterpret_cast<const void*>(place_kernel<Frame>); }
const void* fold_sums_kernel() { return reinterpret_cast<const void*>(sums_kernel); }

}  // namespace fo::gpu
