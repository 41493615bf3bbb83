// What the process shares between calls on GPUs.
#pragma once

#include <cuda_runtime_api.h>

#include <map>
#include <mutex>

#include "cuda/backend.h"

namespace fo::cuda {

// Throws std::runtime_error, saying what failed and what would help.
void check(cudaError_t status, const char* action);

// The streams and events of one route on one GPU. Steps use them in turn, and so share a ring.
struct Channel {
  std::mutex turn;
  cudaStream_t inward, kernels, outward;
  cudaEvent_t filled[kRingBuffers], computed[kRingBuffers], emptied[kRingBuffers];
  int next_buffer = 0;

  Channel();  // on the current GPU
};

// cuRAND may keep a generator's state in device memory, so its draws take turns on the GPU too.
struct Generator {
  std::mutex turn;
  void* handle = nullptr;
  cudaEvent_t used;
};

class Context {
 public:
  // Created on first use and never destroyed: at exit the driver may be gone before we are.
  static Context& instance();

  // The architecture, such as 90, that our code on this GPU was compiled for, which may be older
  // than the GPU's own. Throws unless the driver works and this build has code for the GPU.
  int code_architecture(int gpu);

  // Memory for one call. It comes from torch's allocator, which orders its reuse on the current
  // stream and keeps it for a CUDA graph that captured it.
  std::shared_ptr<void> workspace(int gpu, std::size_t bytes) const;

  // Each is made on first use.
  Channel& channel(int gpu, Route route);
  void* cublas(int gpu);
  Generator& generator(int gpu);

  // Makes a GPU current for this thread, then puts back what was current. That may be nothing:
  // restoring by ordinal would start a context, and take memory, on a GPU that nobody is using.
  class OnDevice {
   public:
    explicit OnDevice(int gpu);
    ~OnDevice();
    OnDevice(const OnDevice&) = delete;
    OnDevice& operator=(const OnDevice&) = delete;

   private:
    void* previous_ = nullptr;
  };

 private:
  Context() = default;

  std::mutex mutex_;
  std::map<int, int> code_architectures_;
  std::map<std::pair<int, Route>, Channel> channels_;
  std::map<int, void*> cublas_handles_;
  std::map<int, Generator> generators_;
};

}  // namespace fo::cuda
