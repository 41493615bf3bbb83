// What the process shares between calls on GPUs.
#pragma once

#include <map>
#include <mutex>

#include "gpu/backend.h"
#include "vendor/streams.h"

namespace fo::gpu {

// The streams and events of one route on one GPU. Steps use them in turn, and so share a ring.
struct Channel {
  std::mutex lock;
  // They are urgent, because a chunk's short kernel must get in between those of a backward pass.
  void* inward = vendor::make_urgent_stream();
  void* kernels = vendor::make_urgent_stream();
  void* outward = vendor::make_urgent_stream();
  vendor::Event filled[kRingBuffers], computed[kRingBuffers], emptied[kRingBuffers];
  int next_buffer = 0;

  Channel();  // on the current GPU
};

class Context {
 public:
  // Created on first use and never destroyed: at exit the driver may be gone before we are.
  static Context& instance();

  // Memory for one call. It comes from torch's allocator, which orders its reuse on the current
  // stream and keeps it for a CUDA graph that captured it.
  std::shared_ptr<void> workspace(int gpu, std::size_t bytes) const;

  // Made on first use.
  Channel& channel(int gpu, Route route);

 private:
  Context() = default;

  std::mutex mutex_;
  std::map<std::pair<int, Route>, Channel> channels_;
};

}  // namespace fo::gpu
