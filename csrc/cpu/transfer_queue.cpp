#include "cpu/transfer_queue.h"

#include <atomic>
#include <chrono>
#include <cstring>
#include <future>
#include <mutex>
#include <thread>
#include <utility>

#include "cpu/backend.h"

namespace fo::cpu {
namespace {

std::atomic<int> g_inward_delay{0}, g_outward_delay{0};

// The end of some copies. One that is not valid stands for no copies at all.
using Event = std::shared_future<void>;

void wait_for(const Event& event) {
  if (event.valid()) event.wait();
}

// Starts the copies after `last`, which is the end of those before them in their direction, and
// after `also`. Their own end then becomes `last`.
Event start(std::vector<Copy> copies, int delay, Event& last, Event also = {}) {
  auto run = [copies = std::move(copies), delay, before = last, also]() mutable {
    wait_for(std::exchange(before, {}));  // letting go, so that no chain of events builds up
    wait_for(std::exchange(also, {}));
    std::this_thread::sleep_for(std::chrono::microseconds(delay));
    for (const Copy& copy : copies) std::memcpy(copy.to, copy.from, copy.bytes);
  };
  return last = std::async(std::launch::async, std::move(run));
}

// As on a GPU, all the steps of one route take turns at its ring.
struct Channel {
  std::mutex turn;
  Event inward, outward, filled[kRingBuffers], emptied[kRingBuffers];
  int next_buffer = 0;
};

class HostTransferQueue final : public TransferQueue {
 public:
  HostTransferQueue(Channel& channel, int threads)
      : channel_(channel), backend_(make_backend(threads)) {}
  ~HostTransferQueue() override { wait(); }

  void follow_caller() override {}  // the CPU has no streams

  void open() override { channel_.turn.lock(); }

  void close() noexcept override {
    wait_for(channel_.inward);  // an error may have left copies that nobody awaited
    done_ = channel_.outward;
    channel_.turn.unlock();
  }

  int next_buffer() override {
    return channel_.next_buffer = (channel_.next_buffer + 1) % kRingBuffers;
  }

  void fetch(int buffer, const std::vector<Copy>& copies) override {
    channel_.filled[buffer] =
        start(copies, g_inward_delay, channel_.inward, channel_.emptied[buffer]);
  }

  void await(int buffer) override { wait_for(channel_.filled[buffer]); }

  Backend& gpu() override { return *backend_; }

  void send_back(int buffer, const std::vector<Copy>& copies) override {
    channel_.emptied[buffer] = start(copies, g_outward_delay, channel_.outward);
  }

  void wait() override { wait_for(done_); }

 private:
  Channel& channel_;
  std::unique_ptr<Backend> backend_;
  Event done_;
};

}  // namespace

std::unique_ptr<TransferQueue> make_transfer_queue(Route route, int threads) {
  static Channel* const channels = new Channel[2];  // never destroyed, so that exit waits for none
  return std::make_unique<HostTransferQueue>(channels[route == Route::kHostStateGpuUpdate],
                                             threads);
}

void delay_copies(int inward_microseconds, int outward_microseconds) {
  g_inward_delay = inward_microseconds;
  g_outward_delay = outward_microseconds;
}

}  // namespace fo::cpu
