// The OpenMP driver: one parallel region per pass, over the tiles of all tensors.
#include "cpu/backend.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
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

struct Reduction {
  int sums = 0;
  Fold fold = nullptr;
};

template <class Pass>
constexpr Reduction reduction_of() {
  if constexpr (Pass::kSums > 0) {
    return {Pass::kSums, fold<Pass>};
  } else {
    return {};
  }
}

template <class... Pass>
constexpr std::array<Reduction, kPasses> reductions_of(List<Pass...>) {
  return {reduction_of<Pass>()...};
}

template <class... Rule>
constexpr std::array<Prepare, kRules> prepares_of(List<Rule...>) {
  return {prepare<Rule>...};
}

constexpr auto kReductions = reductions_of(Passes{});
constexpr auto kPrepares = prepares_of(Rules{});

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

  Tiling(const Jobs& jobs, const KernelTable& kernels) {
    for (const auto& [pass, batch] : jobs) {
      const TileKernel kernel = pass == kTraced
                                    ? reinterpret_cast<TileKernel>(batch->compiled->update)
                                    : kernels[pass][variant_for(pass, batch->formats, Passes{})];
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

  void* workspace(std::size_t bytes) override {
    return workspaces_.emplace_back(new std::max_align_t[bytes / sizeof(std::max_align_t) + 1])
        .get();
  }

  void reserve(const Jobs& jobs) override {
    std::size_t sums = 0;
    for (const auto& [pass, batch] : jobs) {
      for (const Operands& tensor : batch->tensors) {
        sums += tiles_in(tensor.size, kTile) * kReductions[pass].sums;
      }
    }
    if (sums > partials_.size()) partials_.resize(sums);
  }

  void prepare(const Jobs& jobs, const void* args, const std::vector<Options>& options) override {
    const FloatMode mode;
    for (const auto& [rule, batch] : jobs) {
      const Prepare one =
          rule == kTraced ? reinterpret_cast<Prepare>(batch->compiled->prepare) : kPrepares[rule];
      for (const Operands& tensor : batch->tensors) {
        one(*static_cast<const StepArgs*>(args), options[tensor.options], batch->formats,
            {tensor.step, tensor.id, tensor.tensor_index});
      }
    }
  }

  void run(const Jobs& jobs, const void* args) override {
    run_tiles(Tiling(jobs, kernels_), args, 0);
  }

  void reduce(const Jobs& jobs, const void* args, Scope scope) override {
    reserve(jobs);
    const auto [sums, fold] = kReductions[jobs.front().kernel];
    const Tiling tiling(jobs, kernels_);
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

Compiled load(const std::string& path, int states) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* prepare = library ? dlsym(library, "fo_prepare") : nullptr;
  void* update = prepare ? dlsym(library, "fo_update") : nullptr;
  if (!update)
    throw std::runtime_error(std::string("fused-optim could not load a rule: ") + dlerror());
  return {prepare, update, states};
}

}  // namespace fo::cpu
