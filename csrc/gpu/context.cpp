#include "gpu/context.h"

#include "vendor/launching.h"

namespace fo::gpu {
namespace {

Allocator g_allocator = nullptr;

}  // namespace

void set_allocator(Allocator allocator) { g_allocator = allocator; }

Channel::Channel() {
  for (int buffer = 0; buffer < kRingBuffers; ++buffer) {
    for (vendor::Event* event : {&filled[buffer], &computed[buffer], &emptied[buffer]}) {
      *event = vendor::make_event();
    }
  }
}

Context& Context::instance() {
  static Context* const context = new Context();
  return *context;
}

std::shared_ptr<void> Context::workspace(int gpu, std::size_t bytes) const {
  return g_allocator(gpu, bytes);
}

Channel& Context::channel(int gpu, Route route) {
  const std::lock_guard lock(mutex_);
  const vendor::OnDevice on_device(gpu);
  return channels_[{gpu, route}];
}

}  // namespace fo::gpu
