#include <stdexcept>

#include "cuda/backend.h"

namespace fo::cuda {
namespace {

[[noreturn]] void refuse() {
  throw std::runtime_error(
      "fused-optim was built without CUDA, so it cannot take CUDA tensors. Reinstall it with nvcc "
      "(CUDA 12.1 or later) on PATH: pip install --no-cache-dir --force-reinstall --no-deps .");
}

}  // namespace

void set_allocator(Allocator) {}
std::unique_ptr<Backend> make_backend(int, void*) { refuse(); }
std::unique_ptr<Link> make_link(int, void*, Route) { refuse(); }
std::shared_ptr<void> pin(int, void*, std::size_t) { refuse(); }

}  // namespace fo::cuda
