// Normal numbers from the Context's cuRAND generator.
#include "cuda/context.h"
#include "cuda/library.h"

namespace fo::cuda {
namespace {

void check_curand(int status) {
  if (status != 0) throw std::runtime_error("cuRAND failed with status " + std::to_string(status));
}

}  // namespace

Generator& Context::generator(int gpu) {
  const CurandApi& api = opened<CurandApi>();
  const std::lock_guard lock(mutex_);
  Generator& generator = generators_[gpu];
  if (!generator.handle) {
    const OnDevice on_device(gpu);
    check(cudaEventCreateWithFlags(&generator.used, cudaEventDisableTiming), "create an event");
    check_curand(api.curandCreateGenerator(&generator.handle, CurandApi::kPhilox));
  }
  return generator;
}

// Each draw says where it stands, so that sources on other threads can draw in between.
NormalSource make_normal_source(int gpu, void* stream, u64 seed) {
  Generator& generator = Context::instance().generator(gpu);
  return [=, &generator, offset = u64{0}](float* out, i64 count) mutable {
    const CurandApi& api = opened<CurandApi>();
    const auto queue = static_cast<cudaStream_t>(stream);
    const Context::OnDevice on_device(gpu);
    const std::lock_guard lock(generator.turn);
    check(cudaStreamWaitEvent(queue, generator.used, 0), "order two streams");
    check_curand(api.curandSetStream(generator.handle, stream));
    check_curand(api.curandSetPseudoRandomGeneratorSeed(generator.handle, seed));
    check_curand(api.curandSetGeneratorOffset(generator.handle, offset));
    check_curand(api.curandGenerateNormal(generator.handle, out, count, 0, 1));
    check(cudaEventRecord(generator.used, queue), "record an event");
    offset += count;
  };
}

}  // namespace fo::cuda
