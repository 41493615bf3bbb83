// The OpenMP driver: one parallel region per pass, over the tiles of all tensors.
#include "cpu/backend.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "backend/tiles.h"
#include "cpu/dispatch.h"
#include "cpu/float_mode.h"
#include "cpu/thread_pool.h"
#include "cpu/tuning.h"

namespace fo::cpu {
namespace {

using Fold = void (*)(const void* args, u32 tensor_index, const double* partials, i64 tiles);

template <class Pass>
void fold(const void* erased_args, u32 tensor_index, const double* partials, i64 tiles) {
  const auto& args = *static_cast<const typename Pass::Args*>(erased_args);
  double sums[Pass::kSums];
  for (int sum = 0; sum < Pass::kSums; ++sum) {
    sums[sum] = Pass::identity(args);
    for (i64 tile = 0; tile < tiles; ++tile) {
      sums[sum] = Pass::combine(args, sums[sum], partials[tile * Pass::kSums + sum]);
    }
  }
  Pass::finish(args, tensor_index, sums);
}

template <class Pass>
Kernel sums_of() {
  if constexpr (Pass::kSums > 0) {
    return {nullptr, Pass::kSums, reinterpret_cast<const void*>(fold<Pass>)};
  } else {
    return {};
  }
}

// A kernel with all but its entry, which depends on the instruction set.
template <class... Pass>
Kernel sums_of(int pass, List<Pass...>) {
  static const Kernel table[] = {sums_of<Pass>()...};
  return table[pass];
}

template <class... Rule>
Prepare prepare_of(int rule, List<Rule...>) {
  constexpr Prepare kTable[] = {prepare<Rule>...};
  return kTable[rule];
}

template <class Function>
Function as(const void* address) {
  return reinterpret_cast<Function>(const_cast<void*>(address));
}

// The tiles of some jobs, numbered in order.
struct Tiling {
  struct Entry {
    const Operands* tensor;
    TileKernel kernel;
    Formats formats;
    i64 first_tile;
    i64 end_tile;
  };

  std::vector<Entry> entries;
  i64 tiles = 0;
  i64 elements = 0;

  explicit Tiling(const Jobs& jobs) {
    for (const auto& [handle, batch] : jobs) {
      const auto kernel = as<TileKernel>(handle.entry);
      for (const Operands& tensor : batch->tensors) {
        const i64 first = tiles;
        tiles += tiles_in(tensor.size, kTile);
        elements += tensor.size;
        entries.push_back({&tensor, kernel, batch->formats, first, tiles});
      }
    }
  }

  void run(i64 first, i64 end, const void* args, double* partials, int sums) const {
    auto entry = std::partition_point(entries.begin(), entries.end(),
                                      [&](const Entry& e) { return e.end_tile <= first; });
    for (i64 tile = first; tile < end; ++tile) {
      if (tile == entry->end_tile) ++entry;
      const i64 begin = (tile - entry->first_tile) * kTile;
      const i64 stop = std::min(begin + kTile, entry->tensor->size);
      entry->kernel(args, {entry->tensor, entry->formats, begin, stop, partials + tile * sums});
    }
  }
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads) : kernels_(*active_isa().kernels), pool_(threads) {}

  Device device() const override { return {}; }

  Kernel prepare_kernel(int rule) override {
    return {reinterpret_cast<const void*>(prepare_of(rule, Rules{}))};
  }

  Kernel pass_kernel(int pass, Formats formats) override {
    Kernel kernel = sums_of(pass, Passes{});
    kernel.entry =
        reinterpret_cast<const void*>(kernels_[pass][variant_for(pass, formats, Passes{})]);
    return kernel;
  }

  void* workspace(std::size_t bytes) override {
    return workspaces_.emplace_back(new std::max_align_t[bytes / sizeof(std::max_align_t) + 1])
        .get();
  }

  void reserve(const Jobs& jobs) override {
    std::size_t sums = 0;
    for (const auto& [kernel, batch] : jobs) {
      for (const Operands& tensor : batch->tensors) {
        sums += tiles_in(tensor.size, kTile) * kernel.sums;
      }
    }
    if (sums > partials_.size()) partials_.resize(sums);
  }

  void prepare(const Jobs& jobs, const void* args, const std::vector<Options>& options) override {
    const FloatMode mode;
    for (const auto& [kernel, batch] : jobs) {
      const auto one = as<Prepare>(kernel.entry);
      for (const Operands& tensor : batch->tensors) {
        one(*static_cast<const StepArgs*>(args), options[tensor.options], batch->formats,
            {tensor.step, tensor.id, tensor.tensor_index});
      }
    }
  }

  void place_shards(const StepArgs& args, const std::vector<ShardPlace>& shards) override {
    for (const ShardPlace& shard : shards) place_shard(args, shard);
  }

  void run(const Jobs& jobs, const void* args) override { run_tiles(Tiling(jobs), args, 0); }

  void reduce(const Jobs& jobs, const void* args, Scope scope) override {
    reserve(jobs);
    const int sums = jobs.front().kernel.sums;
    const auto fold = as<Fold>(jobs.front().kernel.fold);
    const Tiling tiling(jobs);
    run_tiles(tiling, args, sums);

    const FloatMode mode;
    if (scope == Scope::kAllTensors) return fold(args, 0, partials_.data(), tiling.tiles);
    for (const Tiling::Entry& entry : tiling.entries) {
      fold(args, entry.tensor->tensor_index, partials_.data() + entry.first_tile * sums,
           entry.end_tile - entry.first_tile);
    }
  }

  void in_quick_succession(const std::function<void()>& calls) override { pool_.stand_by(calls); }

 private:
  // Threads claim runs of tiles as they go, so a core that is shared or slow holds nobody up.
  void run_tiles(const Tiling& tiling, const void* args, int sums) {
    const i64 claim = std::clamp<i64>(tiling.tiles / (8 * pool_.size()), 1, kMaxTilesPerClaim);
    std::atomic<i64> next{0};
    const auto work = [&] {
      const FloatMode mode;
      for (i64 first; (first = next.fetch_add(claim, std::memory_order_relaxed)) < tiling.tiles;) {
        tiling.run(first, std::min(first + claim, tiling.tiles), args, partials_.data(), sums);
      }
    };
    // All threads or one: libgomp ends the threads that a smaller team leaves out.
    if (pool_.size() == 1 || tiling.elements < kParallelElements) return work();
    pool_.share(work);
  }

  const KernelTable& kernels_;
  ThreadPool pool_;
  std::vector<std::unique_ptr<std::max_align_t[]>> workspaces_;
  std::vector<double> partials_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(int threads) { return std::make_unique<CpuBackend>(threads); }

Compiled load(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* prepare = library ? dlsym(library, "fo_prepare") : nullptr;
  void* update = prepare ? dlsym(library, "fo_update") : nullptr;
  if (!update)
    throw std::runtime_error(std::string("fused-optim could not load a rule: ") + dlerror());
  return {{prepare}, {update}};
}

}  // namespace fo::cpu
