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

}  // namespace fo::cuda
