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
void set_locator(Locator) {}
std::unique_ptr<Backend> make_backend(int, void*) { refuse(); }
std::unique_ptr<TransferQueue> make_transfer_queue(int, void*, Route) { refuse(); }
std::shared_ptr<void> pin(int, void*, std::size_t) { refuse(); }
std::unique_ptr<Multiplier> make_multiplier(int, void*) { refuse(); }
void use_symmetric_kernel(SymmetricKernelUse) {}
NormalSource make_normal_source(int, void*, u64) { refuse(); }
std::pair<int, int> nvrtc_version() { refuse(); }
std::vector<int> nvrtc_architectures() { refuse(); }
std::string compile(const std::string&, const std::map<std::string, std::string>&,
                    const std::vector<std::string>&) {
  refuse();
}
Compiled load(int, const std::string&, int) { refuse(); }

}  // namespace fo::cuda
