// Instantiates the kernels for every entry of the catalog.
#include "cuda/kernels.cuh"
#include "cuda/kernels.h"

namespace fo::cuda {
namespace {

template <class Pass, class... Variant>
PassKernels kernels_of(List<Variant...>) {
  const void* fold = nullptr;
  if constexpr (Pass::kSums > 0) fold = reinterpret_cast<const void*>(fold_kernel<Pass>);
  return {{{reinterpret_cast<const void*>(pass_kernel<Pass, Variant>), Pass::kSums, fold,
            arrays_used<Pass, Variant>(), kTile<Pass, Variant>}...}};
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

// One thread per shard.
__global__ void place_kernel(const __grid_constant__ StepArgs args,
                             const __grid_constant__ ShardTable table) {
  admit_next_kernel();
  await_previous_kernel();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < table.count) place_shard(args, table.shards[index]);
}

}  // namespace

const PassKernels& pass_kernels(int pass) { return find_pass(pass, Passes{}); }
const void* rule_prepare_kernel(int rule) { return find_rule(rule, Rules{}); }
const void* place_shards_kernel() { return reinterpret_cast<const void*>(place_kernel); }

}  // namespace fo::cuda
