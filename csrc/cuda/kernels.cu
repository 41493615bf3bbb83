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

}  // namespace

const PassKernels& pass_kernels(int pass) { return find_pass(pass, Passes{}); }
const void* rule_prepare_kernel(int rule) { return find_rule(rule, Rules{}); }

}  // namespace fo::cuda
