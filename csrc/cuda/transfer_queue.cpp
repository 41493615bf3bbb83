// Offload's copies, on the Context's streams, and the pinning of the memory that they reach.
#include <unistd.h>

#include <optional>

#include "cuda/context.h"

namespace fo::cuda {
namespace {

using Event = std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)>;

Event make_event() {
  cudaEvent_t event;
  // Whoever waits for it sleeps, and leaves the core to the CPU's kernels.
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming | cudaEventBlockingSync),
        "create an event");
  return {event, cudaEventDestroy};
}

void record(cudaEvent_t event, cudaStream_t stream) {
  check(cudaEventRecord(event, stream), "record an event");
}

void hold_back(cudaStream_t stream, cudaEvent_t event) {
  check(cudaStreamWaitEvent(stream, event, 0), "order two streams");
}

void start(const std::vector<Copy>& copies, cudaStream_t stream) {
  for (const Copy& copy : copies) {
    check(cudaMemcpyAsync(copy.to, copy.from, copy.bytes, cudaMemcpyDefault, stream),
          "copy between the host and the GPU");
  }
}

class CudaTransferQueue final : public TransferQueue {
 public:
  // The GPU is current.
  CudaTransferQueue(int gpu, cudaStream_t caller, Route route)
      : gpu_(gpu),
        caller_(caller),
        computes_here_(route == Route::kHostStateGpuUpdate),
        channel_(Context::instance().channel(gpu, route)),
        backend_(make_backend(gpu, channel_.kernels)) {}

  ~CudaTransferQueue() override { cudaEventSynchronize(done_.get()); }

  void follow_caller() override {
    const Context::OnDevice on_device(gpu_);
    record(ready_.get(), caller_);
  }

  void open() override {
    on_device_.emplace(gpu_);
    channel_.turn.lock();
    unreturned_ = 0;
  }

  void close() noexcept override {
    // Each chunk ends on the outward stream, unless an error has cut it short.
    if (unreturned_ > 0 || cudaEventRecord(done_.get(), channel_.outward) != cudaSuccess) {
      for (cudaStream_t stream : {channel_.inward, channel_.kernels, channel_.outward}) {
        cudaStreamSynchronize(stream);
      }
    }
    channel_.turn.unlock();
    on_device_.reset();
  }

  int next_buffer() override {
    return channel_.next_buffer = (channel_.next_buffer + 1) % kRingBuffers;
  }

  void fetch(int buffer, const std::vector<Copy>& copies) override {
    if (unreturned_++ == 0) hold_back(channel_.inward, ready_.get());
    hold_back(channel_.inward, channel_.emptied[buffer]);
    start(copies, channel_.inward);
    record(channel_.filled[buffer], channel_.inward);
  }

  void await(int buffer) override {
    if (computes_here_) return hold_back(channel_.kernels, channel_.filled[buffer]);
    check(cudaEventSynchronize(channel_.filled[buffer]), "copy to the host");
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

  void wait() override { check(cudaEventSynchronize(done_.get()), "finish an offloaded step"); }

 private:
  int gpu_;
  cudaStream_t caller_;
  bool computes_here_;
  Channel& channel_;
  std::unique_ptr<Backend> backend_;
  Event ready_ = make_event(), done_ = make_event();
  std::optional<Context::OnDevice> on_device_;
  int unreturned_ = 0;
};

void unpin(int gpu, void* memory) noexcept try {
  const Context::OnDevice on_device(gpu);
  // The garbage collector may call this while a graph is captured, which must not spoil the graph.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  cudaHostUnregister(memory);
  cudaThreadExchangeStreamCaptureMode(&mode);
} catch (const std::exception&) {
  // The driver has shut down, and has let go of the memory itself.
}

}  // namespace

std::unique_ptr<TransferQueue> make_transfer_queue(int gpu, void* stream, Route route) {
  const Context::OnDevice on_device(gpu);
  return std::make_unique<CudaTransferQueue>(gpu, static_cast<cudaStream_t>(stream), route);
}

std::shared_ptr<void> pin(int gpu, void* memory, std::size_t bytes) {
  const Context::OnDevice on_device(gpu);
  check(cudaHostRegister(memory, bytes, cudaHostRegisterPortable), "pin host memory");
  return {memory, [gpu, process = getpid()](void* pinned) {
            if (getpid() == process) unpin(gpu, pinned);  // a forked child has no driver
          }};
}

}  // namespace fo::cuda
