// How a kernel keeps its place in a stream when it is launched early.
#pragma once

namespace fo::cuda {

// From sm_90, our kernels may start before the previous one in the stream has ended, which
// hides the gap between them. So each calls this before it touches global memory.
__device__ __forceinline__ void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// For a kernel of a few blocks, which leaves room for the next one's to wait in.
__device__ __forceinline__ void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace fo::cuda
