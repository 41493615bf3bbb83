#include "cuda/context.h"

#include <stdexcept>
#include <string>

#include "cuda/kernels.h"
#include "cuda/library.h"

namespace fo::cuda {
namespace {

Allocator g_allocator = nullptr;

std::string advice_for(cudaError_t status) {
  const std::string version =
      std::to_string(CUDART_VERSION / 1000) + "." + std::to_string(CUDART_VERSION % 1000 / 10);
  switch (status) {
    case cudaErrorInsufficientDriver:
    case cudaErrorUnsupportedPtxVersion:
      return ". This build uses CUDA " + version +
             ": update the NVIDIA driver, or rebuild with an older toolkit";
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
    case cudaErrorJitCompilationDisabled:
    case cudaErrorJitCompilerNotFound:
      return ". This build has code for " FO_CUDA_ARCHITECTURES
             ": rebuild with this GPU in TORCH_CUDA_ARCH_LIST";
    default: return "";
  }
}

}  // namespace

void set_allocator(Allocator allocator) { g_allocator = allocator; }

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("fused-optim could not ") + action + ": " +
                           cudaGetErrorString(status) + advice_for(status));
}

Channel::Channel() {
  // A chunk's short kernel must get in between those of a backward pass.
  int lowest, highest;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "create a stream");
  for (cudaStream_t* stream : {&inward, &kernels, &outward}) {
    check(cudaStreamCreateWithPriority(stream, cudaStreamNonBlocking, highest), "create a stream");
  }
  for (int buffer = 0; buffer < kRingBuffers; ++buffer) {
    for (cudaEvent_t* event : {&filled[buffer], &computed[buffer], &emptied[buffer]}) {
      check(cudaEventCreateWithFlags(event, cudaEventDisableTiming), "create an event");
    }
  }
}

Context& Context::instance() {
  static Context* const context = new Context();
  return *context;
}

int Context::code_architecture(int gpu) {
  const std::lock_guard lock(mutex_);
  if (code_architectures_.count(gpu)) return code_architectures_[gpu];
  const OnDevice on_device(gpu);
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, rule_prepare_kernel(0)), "load its kernels");
  return code_architectures_[gpu] = attributes.ptxVersion;
}

std::shared_ptr<void> Context::workspace(int gpu, std::size_t bytes) const {
  return g_allocator(gpu, bytes);
}

Channel& Context::channel(int gpu, Route route) {
  const std::lock_guard lock(mutex_);
  const OnDevice on_device(gpu);
  return channels_[{gpu, route}];
}

Context::OnDevice::OnDevice(int gpu) {
  opened<DriverApi>().cuCtxGetCurrent(&previous_);
  check(cudaSetDevice(gpu), "select the GPU");
}

Context::OnDevice::~OnDevice() { opened<DriverApi>().cuCtxSetCurrent(previous_); }

}  // namespace fo::cuda
