// Offload's copies, on the Context's streams.
#include <optional>

#include "gpu/context.h"
#include "vendor/launching.h"

namespace fo::gpu {
namespace {

using vendor::hold_back;
using vendor::record;

void start(const std::vector<Copy>& copies, void* stream) {
  for (const Copy& copy : copies) vendor::start_copy(copy.to, copy.from, copy.bytes, stream);
}

class GpuTransferQueue final : public TransferQueue {
 public:
  // The GPU is current.
  GpuTransferQueue(int gpu, void* caller, Route route)
      : gpu_(gpu),
        caller_(caller),
        computes_here_(route == Route::kHostStateGpuUpdate),
        channel_(Context::instance().channel(gpu, route)),
        backend_(make_backend(gpu, channel_.kernels)) {}

  ~GpuTransferQueue() override { vendor::drain(done_); }

  void follow_caller() override {
    const vendor::OnDevice on_device(gpu_);
    record(ready_, caller_);
  }

  void open() override {
    on_device_.emplace(gpu_);
    channel_.lock.lock();
    unreturned_ = 0;
  }

  void close() noexcept override {
    // Each chunk ends on the outward stream, unless an error has cut it short.
    if (unreturned_ > 0 || !try_record_end()) {
      for (void* stream : {channel_.inward, channel_.kernels, channel_.outward})
        vendor::drain(stream);
    }
    channel_.lock.unlock();
    on_device_.reset();
  }

  int next_buffer() override {
    return channel_.next_buffer = (channel_.next_buffer + 1) % kRingBuffers;
  }

  void fetch(int buffer, const std::vector<Copy>& copies) override {
    if (unreturned_++ == 0) hold_back(channel_.inward, ready_);
    hold_back(channel_.inward, channel_.emptied[buffer]);
    start(copies, channel_.inward);
    record(channel_.filled[buffer], channel_.inward);
  }

  void await(int buffer) override {
    if (computes_here_) return hold_back(channel_.kernels, channel_.filled[buffer]);
    vendor::wait_for(channel_.filled[buffer], "copy to the host");
  }

  Backend& gpu() override { return *backend_; }

  void send_back(int buffer, const std::vector<Copy>& copies) override {
    if (computes_here_) {
      record(channel_.computed[buffer], channel_.kernels);
      hold_back(channel_.outward, channel_.computed[buffer]);
    }
    start(copies, channel_.outward);
    record(channel_.emptied[buffer], channel_.outward);
    unreturned_ -= 1;
  }

  void wait() override { vendor::wait_for(done_, "finish an offloaded step"); }

 private:
  bool try_record_end() noexcept try {
    record(done_, channel_.outward);
    return true;
  } catch (const std::exception&) {
    return false;
  }

  int gpu_;
  void* caller_;
  bool computes_here_;
  Channel& channel_;
  std::unique_ptr<Backend> backend_;
  vendor::Event ready_ = vendor::make_event();
  // Whoever waits for it sleeps, and leaves the core to the CPU's kernels.
  vendor::Event done_ = vendor::make_event(vendor::Waiting::kSleeps);
  std::optional<vendor::OnDevice> on_device_;
  int unreturned_ = 0;
};

}  // namespace

std::unique_ptr<TransferQueue> make_transfer_queue(int gpu, void* stream, Route route) {
  const vendor::OnDevice on_device(gpu);
  return std::make_unique<GpuTransferQueue>(gpu, stream, route);
}

}  // namespace fo::gpu
