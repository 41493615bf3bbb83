#include "cuda/modules.h"

#include "cuda/context.h"
#include "cuda/library.h"

namespace fo::cuda {
namespace {

void check_driver(int status, const char* action) {
  if (status == 0) return;
  const char* reason = nullptr;
  opened<DriverApi>().cuGetErrorString(status, &reason);
  throw std::runtime_error(std::string("fused-optim could not ") + action + ": " +
                           (reason ? reason : "unknown error"));
}

}  // namespace

Compiled load(int gpu, const std::string& image, int sweeps) {
  const DriverApi& api = opened<DriverApi>();
  const Context::OnDevice on_device(gpu);
  void* module;
  check_driver(api.cuModuleLoadData(&module, image.c_str()), "load a compiled rule");
  const auto find = [&](const std::string& name) {
    void* function;
    check_driver(api.cuModuleGetFunction(&function, module, name.c_str()), "find a kernel");
    return function;
  };
  Compiled compiled{find("fo_prepare"), {}};
  for (int at = 0; at < sweeps; ++at)
    compiled.sweeps.push_back(find("fo_sweep" + std::to_string(at)));
  return compiled;
}

void launch_compiled(const void* function, u32 blocks, u32 threads, void* stream,
                     void** arguments) {
  check_driver(opened<DriverApi>().cuLaunchKernel(const_cast<void*>(function), blocks, 1, 1,
                                                  threads, 1, 1, 0, stream, arguments, nullptr),
               "launch a kernel");
}

}  // namespace fo::cuda
