// The kernels of a traced rule, for NVRTC. fo::Traced and fo::TracedVariant come first.
#pragma once

#include "cuda/kernels.cuh"
#include "passes/update.h"

namespace fo::cuda {

extern "C" __global__ void fo_prepare(const __grid_constant__ StepArgs args,
                                      const __grid_constant__ PrepareTable table) {
  prepare_tensor<Traced>(args, table);
}

// With more state than Adam has, a limit on registers would make it spill.
extern "C" __global__ void __launch_bounds__(kThreads,
                                             Traced::kStates > 2 ? 0 : kMinBlocks<TracedVariant>)
    fo_update(const __grid_constant__ StepArgs args, const __grid_constant__ TensorTable table) {
  run_tile<Update<Traced>, TracedVariant>(args, table);
}

}  // namespace fo::cuda
