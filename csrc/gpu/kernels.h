// The compiled kernels, as the driver sees them: addresses to launch, and the shape of their work.
#pragma once

#include "backend/backend.h"
#include "passes/catalog.h"

namespace fo::gpu {

// By variant.
using PassKernels = Pack<Kernel, kMaxVariants>;

const PassKernels& pass_kernels(int pass);
const void* rule_prepare_kernel(int rule);
const void* judge_step_kernel();
const void* evaluate_formula_kernel();
const void* place_shards_kernel();
const void* place_frames_kernel();
const void* fold_sums_kernel();

}  // namespace fo::gpu
