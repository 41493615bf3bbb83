// The kernels of a traced rule, for the run-time compiler. fo::Traced and fo::TracedVariant come
// first.
#pragma once

#include "gpu/grid.cuh"

extern "C" __global__ void fo_prepare(const FO_KERNEL_ARGUMENT fo::StepArgs args,
                                      const FO_KERNEL_ARGUMENT fo::gpu::PrepareTable table) {
  fo::gpu::prepare_tensor<fo::Traced>(args, table);
}

// With more state than Adam has, a limit on registers would make it spill.
template <class Pass>
inline constexpr int kTracedMinBlocks =
    Pass::outline().loads > 4 ? 0 : fo::gpu::kMinBlocks<Pass, fo::TracedVariant>;

#define FO_EXPORT_PASS(name, Body, takes_statistics)                                         \
  using name##_t = fo::RulePass<Body, takes_statistics>;                                     \
  extern "C" __global__ void FO_LAUNCH_BOUNDS(fo::gpu::kThreads, kTracedMinBlocks<name##_t>) \
      name(const FO_KERNEL_ARGUMENT fo::StepArgs args,                                       \
           const FO_KERNEL_ARGUMENT fo::gpu::TensorTable table) {                            \
    fo::gpu::run_block<name##_t, fo::TracedVariant>(args, table);                            \
  }
