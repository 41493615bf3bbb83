// Launching the kernels that are built into the module.
#pragma once

#include "cuda/context.h"

namespace fo::cuda {

class Launcher {
 public:
  // Throws, with the reason, if this build cannot run on that GPU.
  Launcher(int gpu, void* stream)
      : stream_(static_cast<cudaStream_t>(stream)),
        kernels_await_(Context::instance().code_architecture(gpu) >= 90) {}

  cudaStream_t stream() const { return stream_; }

  // The GPU must be current, and the kernel must keep to cuda/stream_order.cuh.
  void launch(const void* kernel, i64 blocks, int threads, void** arguments,
              std::size_t shared_bytes = 0) const {
    cudaLaunchAttribute early{};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{
        dim3(static_cast<u32>(blocks)), dim3(threads), shared_bytes, stream_, &early,
        may_start_early() ? 1u : 0u};
    check(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
  }

 private:
  // Not in a graph, which needs CUDA 12.3 for that and has little gap to hide.
  bool may_start_early() const {
    if (!kernels_await_) return false;
    cudaStreamCaptureStatus capture;
    check(cudaStreamIsCapturing(stream_, &capture), "launch a kernel");
    return capture == cudaStreamCaptureStatusNone;
  }

  cudaStream_t stream_;
  bool kernels_await_;
};

}  // namespace fo::cuda
