// The OpenMP driver: one parallel region per pass, over the tiles of all tensors.
#include "cpu/backend.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "cpu/dispatch.h"
#include "cpu/float_mode.h"
#include "cpu/thread_pool.h"
#include "cpu/tuning.h"

namespace fo::cpu {
namespace {

using Finish = void (*)(const void* args, u32 tensor_index, const double* partials, i64 tiles);

template <class Pass>
void finish(const void* erased_args, u32 tensor_index, const double* partials, i64 tiles) {
  const auto& args = *static_cast<const typename Pass::Args*>(erased_args);
  double sum = Pass::identity(args, 0);
  for (i64 tile = 0; tile < tiles; ++tile) sum = Pass::combine(args, 0, sum, partials[tile]);
  Pass::finish(args, tensor_index, &sum);
}

template <class Pass>
constexpr Finish finish_of() {
  if constexpr (kSumsOf<Pass> > 0 && !Pass::outline().is_of_rule) return finish<Pass>;
  return nullptr;
}

template <class... Pass>
Finish finish_of(int pass, List<Pass...>) {
  constexpr Finish kTable[] = {finish_of<Pass>()...};
  return kTable[pass];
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
struct Tiles {
  struct Span {
    const Operands* tensor;
    const Entry* kernel;
    Formats formats;
    const Tiling* tiling;  // only on the grid
    i64 first_tile;
    i64 end_tile;
  };

  std::vector<Span> spans;
  i64 count = 0;
  i64 elements = 0;

  explicit Tiles(const Jobs& jobs = {}) {
    for (const Job& job : jobs) {
      if (spans.empty()) spans.reserve(job.batch->tensors.size());
      for (const Operands& tensor : job.batch->tensors) {
        add(job, tensor, Space::kElements, nullptr);
      }
    }
  }

  void add(const Job& job, const Operands& tensor, Space space, const Tiling* tiling) {
    const i64 items = space == Space::kElements ? tensor.size
                      : tiling                  ? tensor.frame->count(space)
                                                : 1;
    const i64 tiles = tiling ? tiling->tiles : tiles_in(items, kTile);
    const auto* kernel = static_cast<const Entry*>(job.kernel.entry);
    spans.push_back({&tensor, kernel, job.batch->formats, tiling, count, count + tiles});
    count += tiles;
    elements += items;
  }

  void run(i64 first, i64 end, const void* args, double* partials, int sums) const {
    auto span = std::partition_point(spans.begin(), spans.end(),
                                     [&](const Span& each) { return each.end_tile <= first; });
    for (i64 tile = first; tile < end; ++tile) {
      if (tile == span->end_tile) ++span;
      const i64 own = tile - span->first_tile;
      if (span->kernel->on_grid) {
        span->kernel->on_grid(*static_cast<const StepArgs*>(args),
                              {span->tensor, span->formats, span->tiling, own, partials});
      } else {
        const i64 stop = std::min((own + 1) * kTile, span->tensor->size);
        span->kernel->in_order(
            args, {span->tensor, span->formats, own * kTile, stop, partials + tile * sums});
      }
    }
  }
};

Tiling cut_grid(const Box& box, bool is_transposed) {
  Tiling tiling{};
  tiling.strip =
      static_cast<int>(std::clamp<i64>(box.columns, 1, is_transposed ? kTransposedStrip : kStrip));
  const i64 band = std::max<i64>(kBand, kTile / tiling.strip);
  tiling.band = static_cast<int>(std::clamp<i64>(box.rows, 1, band));
  tiling.strips = Divisor::of(divide_up(box.columns, tiling.strip));
  tiling.bands = Divisor::of(divide_up(box.rows, tiling.band));
  tiling.interleave = 1;
  tiling.units_in_tile = static_cast<int>(divide_up(kTile, tiling.strip * tiling.band));
  return tiling;
}

constexpr LaunchLimits kLimits{kTile, ~std::size_t{0}, i64{1} << 60, cut_grid};

void fold_sums(const FoldJob& job, const double* partials, const Sides& sides) {
  double* results = sides.sums + job.first_result;
  for (i64 i = 0; i < job.count && !sides.adds_up; ++i) {
    results[i * job.pitch] = identity_of(job.fold);
  }
  for (i64 part = 0; part < job.parts; ++part) {
    const double* own = partials + job.first_partial + part * job.stride;
    for (i64 i = 0; i < job.count; ++i) {
      results[i * job.pitch] = combine_by(job.fold, results[i * job.pitch], own[i]);
    }
  }
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads) : kernels_(*active_isa().kernels), pool_(threads) {}

  Device device() const override { return {}; }

  Kernel prepare_kernel(int rule) override {
    return {reinterpret_cast<const void*>(prepare_of(rule, Rules{}))};
  }

  Kernel pass_kernel(int pass, Formats formats) override {
    return {&kernels_[pass][variant_for(pass, formats, Passes{})],
            reinterpret_cast<const void*>(finish_of(pass, Passes{}))};
  }

  void* workspace(std::size_t bytes) override {
    return workspaces_.emplace_back(new std::max_align_t[bytes / sizeof(std::max_align_t) + 1])
        .get();
  }

  void judge(const JudgeArgs& args) override {
    const FloatMode mode;
    fo::judge(args);
  }

  void evaluate(const Formula& formula) override {
    const FloatMode mode;
    fo::evaluate(formula);
  }

  void prepare(const Jobs& jobs, const void* args, const std::vector<Options>& options) override {
    const FloatMode mode;
    for (const auto& [kernel, batch] : jobs) {
      const auto one = as<Prepare>(kernel.entry);
      for (const Operands& tensor : batch->tensors) {
        one(*static_cast<const StepArgs*>(args), options[tensor.options], batch->formats,
            {tensor.step, tensor.id, tensor.averaged, tensor.tensor_index});
      }
    }
  }

  void place_shards(const StepArgs& args, const std::vector<ShardPlace>& shards) override {
    for (const ShardPlace& shard : shards) place_shard(args, shard);
  }

  void place_frames(const StepArgs& args, const std::deque<Frame>& frames) override {
    for (const Frame& frame : frames) frame_at(args, frame.tensor_index) = frame;
  }

  Launches plan(const Job& job, const PassShape& pass, const Sides& sides) override {
    Launches launches = plan_launches(job.batch->tensors, kLimits, pass, sides.tensors);
    reserve_partials(most_partials(launches));
    return launches;
  }

  void run(const Job& job, const PassShape& pass, const Launches& launches,
           const StepArgs& args) override {
    for (const Launch& launch : launches) {
      Tiles tiles;
      tiles.spans.reserve(launch.count);
      for (std::size_t at = 0; at < launch.count; ++at) {
        const Tiling* tiling = pass.outline.is_on_grid ? &launch.tilings[at] : nullptr;
        tiles.add(job, job.batch->tensors[launch.first + at], pass.outline.space, tiling);
      }
      run_tiles(tiles, &args, pass.outline.sums);
      const i64 claim = pass.outline.is_on_grid ? 1 : launch.folds.size();
      share_out(launch.folds.size(), claim, launch.partials, [&](i64 first, i64 end) {
        for (i64 at = first; at < end; ++at)
          fold_sums(launch.folds[at], partials_.data(), args.sides);
      });
    }
  }

  void run(const Jobs& jobs, const void* args) override { run_tiles(Tiles(jobs), args, 0); }

  void reduce(const Jobs& jobs, const void* args, Scope scope) override {
    const auto finish = as<Finish>(jobs.front().kernel.finish);
    const Tiles tiles(jobs);
    reserve_partials(tiles.count);
    run_tiles(tiles, args, 1);

    const FloatMode mode;
    if (scope == Scope::kAllTensors) return finish(args, 0, partials_.data(), tiles.count);
    for (const Tiles::Span& span : tiles.spans) {
      finish(args, span.tensor->tensor_index, partials_.data() + span.first_tile,
             span.end_tile - span.first_tile);
    }
  }

  void in_quick_succession(const std::function<void()>& calls) override { pool_.stand_by(calls); }

 private:
  void reserve_partials(std::size_t count) {
    if (count > partials_.size()) partials_.resize(count);
  }

  void run_tiles(const Tiles& tiles, const void* args, int sums) {
    const i64 claim = std::clamp<i64>(tiles.count / (8 * pool_.size()), 1, kMaxTilesPerClaim);
    share_out(tiles.count, claim, tiles.elements,
              [&](i64 first, i64 end) { tiles.run(first, end, args, partials_.data(), sums); });
  }

  // Calls run(first, end) on runs of `claim` items. Threads claim those as they go, so a core that
  // is shared or slow holds nobody up.
  template <class Run>
  void share_out(i64 items, i64 claim, i64 elements, Run run) {
    std::atomic<i64> next{0};
    const auto work = [&] {
      const FloatMode mode;
      for (i64 first; (first = next.fetch_add(claim, std::memory_order_relaxed)) < items;) {
        run(first, std::min(first + claim, items));
      }
    };
    // All threads or one: libgomp ends the threads that a smaller team leaves out.
    if (pool_.size() == 1 || elements < kParallelElements) return work();
    pool_.share(work);
  }

  const KernelTable& kernels_;
  ThreadPool pool_;
  std::vector<std::unique_ptr<std::max_align_t[]>> workspaces_;
  std::vector<double> partials_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(int threads) { return std::make_unique<CpuBackend>(threads); }

Compiled load(const std::string& path, int passes) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  const auto find = [&](const std::string& name) {
    if (const void* entry = library ? dlsym(library, name.c_str()) : nullptr) return entry;
    throw std::runtime_error(std::string("fused-optim could not load a rule: ") + dlerror());
  };
  Compiled compiled{find("fo_prepare"), {}};
  for (int at = 0; at < passes; ++at)
    compiled.passes.push_back(find("fo_pass" + std::to_string(at)));
  return compiled;
}

}  // namespace fo::cpu
