// The kernels of a traced rule, for NVRTC. fo::Traced and fo::TracedVariant come first.
#pragma once

#include "cuda/grid.cuh"

extern "C" __global__ void fo_prepare(const __grid_constant__ fo::StepArgs args,
                                      const __grid_constant__ fo::cuda::PrepareTable table) {
  fo::cuda::prepare_tensor<fo::Traced>(args, table);
}

template <class Body>
using TracedPass = fo::Sweep<fo::Traced, Body, fo::StepVariants>;

// With more state than Adam has, a limit on registers would make it spill.
template <class Body>
inline constexpr int kTracedMinBlocks =
    TracedPass<Body>::outline().loads > 4
        ? 0
        : fo::cuda::kMinBlocks<TracedPass<Body>, fo::TracedVariant>;

#define FO_EXPORT_SWEEP(name, Body)                                                        \
  extern "C" __global__ void __launch_bounds__(fo::cuda::kThreads, kTracedMinBlocks<Body>) \
      name(const __grid_constant__ fo::StepArgs args,                                      \
           const __grid_constant__ fo::cuda::TensorTable table) {                          \
    fo::cuda::run_block<TracedPass<Body>, fo::TracedVariant>(args, table);                 \
  }
