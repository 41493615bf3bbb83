// What an offloaded step needs of a GPU: copies that run in both directions beside the kernels.
#pragma once

#include <cstddef>
#include <vector>

#include "core/backend.h"
#include "core/device.h"

namespace fo {

// Where a GPU parameter's state lives, and who updates it.
enum class Route : u8 {
  kResident,  // beside the parameter
  kOnCpu,     // on the host; the weights and the gradient travel to it
  kOnGpu,     // on the host; it travels to the weights
};

// Where the state is, and with it the step counts and the options that they are read with.
inline Device home_of_state(Device parameter, Route route) {
  return route == Route::kResident ? parameter : Device{};
}

// What travels passes through a ring of this many equal slots, on the side that computes.
inline constexpr int kRingSlots = 4;

struct Copy {
  void* to;
  const void* from;
  std::size_t bytes;
};

// For one step. All its work comes after what was on the caller's stream when it was made, and its
// destructor waits for that work.
class Link {
 public:
  virtual ~Link() = default;

  // The calls below, but for wait(), come between these two and on one thread. Steps take turns.
  virtual void open() = 0;
  virtual void close() noexcept = 0;

  // The slot that has been out of use longest.
  virtual int next_slot() = 0;

  // Starts filling a slot, once what it held has been sent back.
  virtual void fetch(int slot, const std::vector<Copy>& copies) = 0;

  // Holds back whoever computes until the slot is filled.
  virtual void await(int slot) = 0;

  // The kernels of Route::kOnGpu.
  virtual Backend& gpu() = 0;

  // Starts emptying a slot, once its kernels have run.
  virtual void send_back(int slot, const std::vector<Copy>& copies) = 0;

  // Returns when everything has arrived.
  virtual void wait() = 0;
};

}  // namespace fo
