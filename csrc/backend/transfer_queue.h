// What an offloaded step needs of a GPU: copies that run in both directions beside the kernels.
#pragma once

#include <cstddef>
#include <vector>

#include "backend/backend.h"
#include "core/device.h"

namespace fo {

// Where a GPU parameter's state lives, and who updates it.
enum class Route : u8 {
  kResident,            // beside the parameter
  kHostStateCpuUpdate,  // on the host; the weights and the gradient travel to it
  kHostStateGpuUpdate,  // on the host; it travels to the weights
};

// Where the state is, and with it the step counts and the options that they are read with.
inline Device device_of_state(Device parameter, Route route) {
  return route == Route::kResident ? parameter : Device{};
}

// What travels passes through a ring of this many equal buffers, on the side that computes.
inline constexpr int kRingBuffers = 4;

struct Copy {
  void* to;
  const void* from;
  std::size_t bytes;
};

// The copies of one step on one route. Its destructor waits for them.
class TransferQueue {
 public:
  virtual ~TransferQueue() = default;

  // Puts all later work behind what is now on the caller's stream. Call it before the first open().
  virtual void follow_caller() = 0;

  // The calls below, but for wait(), come between these two and on one thread. Steps take turns.
  virtual void open() = 0;
  virtual void close() noexcept = 0;

  // The buffer that has been out of use longest.
  virtual int next_buffer() = 0;

  // Starts filling a buffer, once what it held has been sent back.
  virtual void fetch(int buffer, const std::vector<Copy>& copies) = 0;

  // Holds back whoever computes until the buffer is filled.
  virtual void await(int buffer) = 0;

  // The kernels of Route::kHostStateGpuUpdate.
  virtual Backend& gpu() = 0;

  // Starts emptying a buffer, once its kernels have run.
  virtual void send_back(int buffer, const std::vector<Copy>& copies) = 0;

  // Returns when everything has arrived.
  virtual void wait() = 0;
};

}  // namespace fo
