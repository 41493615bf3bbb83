// The compiled kernels, as the driver sees them: addresses to launch, and the shape of their work.
#pragma once

#include "passes/catalog.h"

namespace fo::cuda {

struct Kernel {
  const void* address;
  u32 arrays;  // a bit for each of Operands::arrays that its table holds
  int tile;
};

struct PassKernels {
  int sums;
  Kernel by_variant[kMaxVariants];
  const void* fold;
};

const PassKernels& pass_kernels(int pass);
const void* rule_prepare_kernel(int rule);

}  // namespace fo::cuda
