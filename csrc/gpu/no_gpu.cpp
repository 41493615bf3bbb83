// Stands in for the GPU backend, and for what the layers above it ask of a vendor.
#include <stdexcept>

#include "gpu/backend.h"
#include "vendor/compiler.h"
#include "vendor/platform.h"
#include "vendor/streams.h"

namespace fo {
namespace {

[[noreturn]] void refuse() {
  throw std::runtime_error(
      "fused-optim was built without CUDA, so it cannot take CUDA tensors. Reinstall it with nvcc "
      "(CUDA 12.1 or later) on PATH: pip install --no-cache-dir --force-reinstall --no-deps .");
}

}  // namespace

void gpu::set_allocator(Allocator) {}
std::unique_ptr<Backend> gpu::make_backend(int, void*) { refuse(); }
std::unique_ptr<TransferQueue> gpu::make_transfer_queue(int, void*, Route) { refuse(); }
Compiled gpu::load(int, const std::string&, int) { refuse(); }

const vendor::Platform vendor::kPlatform{"", "", "", false, false};
std::shared_ptr<void> vendor::pin(int, void*, std::size_t) { refuse(); }
std::pair<int, int> vendor::compiler_version() { refuse(); }
std::vector<std::string> vendor::compiler_targets() { refuse(); }
std::string vendor::compile(const std::string&, const std::map<std::string, std::string>&,
                            const std::vector<std::string>&) {
  refuse();
}

}  // namespace fo
