#include "cuda/library.h"

#include <dlfcn.h>

#include "cuda/backend.h"

namespace fo::cuda {
namespace {

Locator g_locator = nullptr;

}  // namespace

void set_locator(Locator locator) { g_locator = locator; }

Library::Library(const char* name)
    : handle_(dlopen(name ? g_locator(name).c_str() : "libcuda.so.1", RTLD_NOW)) {
  if (handle_) return;
  throw std::runtime_error(name ? std::string("fused-optim could not open ") + dlerror()
                                : "fused-optim found no NVIDIA driver (libcuda.so.1)");
}

void* Library::find(const char* symbol) const {
  if (void* address = dlsym(handle_, symbol)) return address;
  throw std::runtime_error(std::string("fused-optim needs CUDA 12.1 or later: ") + dlerror());
}

// An older driver of CUDA 12 would load the module, and then refuse tables of over 4 KB.
DriverApi::DriverApi() : Library(nullptr) {
  int version = 0;
  reinterpret_cast<int (*)(int*)>(find("cuDriverGetVersion"))(&version);
  if (version >= 12010) return;
  throw std::runtime_error("fused-optim needs CUDA 12.1 or later, but the driver is for CUDA " +
                           std::to_string(version / 1000) + "." +
                           std::to_string(version % 1000 / 10) +
                           ": update the NVIDIA driver to release 530 or later");
}

}  // namespace fo::cuda
