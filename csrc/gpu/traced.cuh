// The kernels of a traced rule, for the run-time compiler. fo::Traced and fo::TracedVariant come
// first.
#pragma once

#include "gpu/grid.cuh"

extern "C" __global__ void fo_prepare(const FO_KERNEL_ARGUMENT fo::StepArgs args,
                                      const FO_KERNEL_ARGUMENT fo::gpu::PrepareTable table) {
  fo::gpu::prepare_tensor<fo::Traced>(args, table);
}

template <class Body>
using TracedPass = fo::Sweep<fo::Traced, Body, fo::StepVariants>;

// With more state than Adam has, a limit on registers would make it spill.
template <class Body>
inline constexpr int kTracedMinBlocks =
    TracedPass<Body>::outline().loads > 4
        ? 0
        : fo::gpu::kMinBlocks<TracedPass<Body>, fo::TracedVariant>;

#define FO_EXPORT_SWEEP(name, Body)                                                      \
  extern "C" __global__ void FO_LAUNCH_BOUNDS(fo::gpu::kThreads, kTracedMinBlocks<Body>) \
      name(const FO_KERNEL_ARGUMENT fo::StepArgs args,                                   \
           const FO_KERNEL_ARGUMENT fo::gpu::TensorTable table) {                        \
    fo::gpu::run_block<TracedPass<Body>, fo::TracedVariant>(args, table);                \
  }
