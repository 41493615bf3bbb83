#include "cuda/modules.h"

#include "cuda/context.h"
#include "cuda/library.h"
#include "cuda/tuning.h"
#include "passes/pass.h"

namespace fo::cuda {
namespace {

void check_driver(int status, const char* action) {
  if (status == 0) return;
  const char* reason = nullptr;
  opened<DriverApi>().cuGetErrorString(status, &reason);
  throw std::runtime_error(std::string("fused-optim could not ") + action + ": " +
                           (reason ? reason : "unknown error"));
}

// All that the arrays and the tile of an Update pass depend on.
template <int kCount>
struct UpdateShape {
  static constexpr int kStates = kCount, kSums = 0;
  static constexpr bool kWrites = true;
};

template <int kStates = 0, class... Variant>
Kernel update_kernel(const void* entry, int states, int variant, List<Variant...> variants) {
  if constexpr (kStates < kMaxStates) {
    if (states > kStates) return update_kernel<kStates + 1>(entry, states, variant, variants);
  }
  using Shape = UpdateShape<kStates>;
  const Kernel kernels[] = {
      {entry, 0, nullptr, arrays_used<Shape, Variant>(), kTile<Shape, Variant>, true}...};
  return kernels[variant];
}

}  // namespace

Compiled load(int gpu, const std::string& image, int states, int variant) {
  const DriverApi& api = opened<DriverApi>();
  const Context::OnDevice on_device(gpu);
  void *module, *prepare, *update;
  check_driver(api.cuModuleLoadData(&module, image.c_str()), "load a compiled rule");
  check_driver(api.cuModuleGetFunction(&prepare, module, "fo_prepare"), "find a kernel");
  check_driver(api.cuModuleGetFunction(&update, module, "fo_update"), "find a kernel");
  return {{prepare, 0, nullptr, 0, 0, true},
          update_kernel(update, states, variant, StepVariants{})};
}

void launch_compiled(const void* function, u32 blocks, u32 threads, void* stream,
                     void** arguments) {
  check_driver(opened<DriverApi>().cuLaunchKernel(const_cast<void*>(function), blocks, 1, 1,
                                                  threads, 1, 1, 0, stream, arguments, nullptr),
               "launch a kernel");
}

}  // namespace fo::cuda
