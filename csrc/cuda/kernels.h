// The compiled kernels, as the driver sees them: addresses to launch, and the shape of their work.
#pragma once

#include "rules/catalog.h"

namespace fo::cuda {

struct PassKernels {
  int arrays;
  int sums;
  int tile;
  const void* by_variant[kVariants];
  const void* fold;
};

const PassKernels& pass_kernels(int pass);
const void* rule_prepare_kernel(int rule);

}  // namespace fo::cuda
