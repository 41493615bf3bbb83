// Fills launch tables and launches kernels on the caller's stream. Nothing here waits for the GPU.
#include "gpu/backend.h"

#include <algorithm>
#include <cstring>

#include "gpu/context.h"
#include "gpu/kernels.h"
#include "gpu/tables.h"
#include "vendor/launching.h"

namespace fo::gpu {
namespace {

constexpr i64 kMaxBlocks = vendor::most_blocks(kThreads);

struct Likeness {
  u16 set;
  u16 but_for;  // the one option whose bits may differ
};

// The first of `count` sets that equals `own` but for the bits of one option, or else set `count`.
Likeness find_like(const Options& own, const Options* sets, u16 count) {
  for (u16 set = 0; set < count; ++set) {
    int differences = 0;
    u16 but_for = 0;
    for (u16 i = 0; i < kMaxOptions && differences < 2; ++i) {
      const Number &ours = own[i], &theirs = sets[set][i];
      if (ours == theirs) continue;
      differences += ours.dtype == theirs.dtype && ours.indirect == theirs.indirect ? 1 : 2;
      but_for = i;
    }
    if (differences < 2) return {set, but_for};
  }
  return {count, 0};
}

int power_of_two_from(i64 least, int most) {
  int power = 1;
  while (power < least && power < most) power *= 2;
  return power;
}

// Narrow rows leave a warp room for several units, which then take turns at consecutive rows.
Tiling cut_grid(const Box& box, bool is_transposed) {
  const int widest = is_transposed ? kTransposedWidth : kWarp;
  const int width = power_of_two_from(divide_up(box.columns, kGridColumns), widest);
  const i64 bands = std::max<i64>(divide_up(box.rows, kGridBand), 1);
  Tiling tiling{};
  tiling.strip = width * kGridColumns;
  tiling.strips = Divisor::of(divide_up(box.columns, tiling.strip));
  tiling.interleave = power_of_two_from(bands, kWarp / width);
  tiling.bands = Divisor::of(divide_up(bands, tiling.interleave) * tiling.interleave);
  tiling.band = static_cast<int>(divide_up(box.rows, tiling.bands.value));
  tiling.units_in_tile = kThreads / width;
  return tiling;
}

template <class... Variant>
Kernel traced_kernel(const void* entry, Outline outline, int variant, List<Variant...>) {
  const u32 arrays[] = {arrays_used<Variant>(outline)...};
  const int tiles[] = {tile_of<Variant>(outline)...};
  return {entry, nullptr, arrays[variant], tiles[variant], true};
}

class GpuBackend final : public Backend {
 public:
  GpuBackend(int gpu, void* stream) : gpu_(gpu), launcher_(gpu, stream) {}

  Device device() const override { return {gpu_}; }

  Kernel prepare_kernel(int rule) override { return {rule_prepare_kernel(rule)}; }

  Kernel pass_kernel(int pass, Formats formats) override {
    return pass_kernels(pass)[variant_for(pass, formats, Passes{})];
  }

  Kernel loaded_kernel(const void* entry, Outline outline, Formats formats) override {
    return traced_kernel(entry, outline, variant_of(formats, StepVariants{}), StepVariants{});
  }

  void* workspace(std::size_t bytes) override {
    bytes = std::max<std::size_t>(bytes, 1);  // an empty tensor of torch's has no address
    return workspaces_.emplace_back(Context::instance().workspace(gpu_, bytes)).get();
  }

  void judge(const JudgeArgs& args) override {
    const vendor::OnDevice on_device(gpu_);
    launch({judge_step_kernel()}, 1, 1, &args);
  }

  void evaluate(const Formula& formula) override {
    const vendor::OnDevice on_device(gpu_);
    launch({evaluate_formula_kernel()}, 1, 1, &formula);
  }

  void prepare(const Jobs& jobs, const void* args, const std::vector<Options>& options) override {
    const vendor::OnDevice on_device(gpu_);
    PrepareTable table;
    for (const auto& [kernel, batch] : jobs) {
      table.formats = batch->formats;
      auto tensor = batch->tensors.begin();
      while (tensor != batch->tensors.end()) {
        u16 sets = 0;
        Likeness like{};
        for (table.count = 0; tensor != batch->tensors.end() && table.count < kPrepareTensors;
             ++tensor) {
          const Options& own = options[tensor->options];
          if (sets == 0 || tensor->options != (tensor - 1)->options) {
            like = find_like(own, table.options, sets);
            if (like.set == kPrepareOptions) break;
            if (like.set == sets) table.options[sets++] = own;
          }
          table.tensors[table.count++] = {
              tensor->step,         tensor->id, tensor->averaged, own[like.but_for].bits,
              tensor->tensor_index, like.set,   like.but_for};
        }
        launch(kernel, (table.count + kWarp - 1) / kWarp, kWarp, args, &table);
      }
    }
  }

  void place_shards(const StepArgs& args, const std::vector<ShardPlace>& shards) override {
    place(place_shards_kernel(), args, shards);
  }

  void place_frames(const StepArgs& args, const std::deque<Frame>& frames) override {
    place(place_frames_kernel(), args, frames);
  }

  Launches plan(const Job& job, const PassShape& pass, const Sides& sides) override {
    Launches launches = plan_launches(
        job.batch->tensors, limits_of(job.kernel, pass.outline.is_on_grid), pass, sides.tensors);
    reserve(most_partials(launches) * sizeof(double));
    return launches;
  }

  void run(const Job& job, const PassShape& pass, const Launches& launches,
           const StepArgs& args) override {
    const vendor::OnDevice on_device(gpu_);
    TensorTable table;
    table.first_tile = 0;
    table.partials = static_cast<double*>(partials_);
    table.spans = nullptr;
    for (const Launch& each : launches) {
      fill(table, job, each);
      if (pass.outline.space == Space::kTensor) {
        launch(job.kernel, divide_up(each.count, kWarp), kWarp, &args, &table);
      } else {
        launch(job.kernel, each.tiles, kThreads, &args, &table);
      }
      fold(each.folds, args.sides, table.partials);
    }
  }

  void run(const Jobs& jobs, const void* args) override {
    const vendor::OnDevice on_device(gpu_);
    run_tiles(jobs, args, {});
  }

  void reduce(const Jobs& jobs, const void* args, Scope scope) override {
    const Partials room = room_for(jobs);
    const vendor::OnDevice on_device(gpu_);
    run_tiles(jobs, args, room);
    const Span* spans = scope == Scope::kEachTensor ? room.spans : nullptr;
    launch({jobs.front().kernel.finish}, spans ? room.tensors : 1, kFoldThreads, args,
           &room.partials, &spans, &room.tiles);
  }

 private:
  struct Partials {
    i64 tensors = 0;
    i64 tiles = 0;
    Span* spans = nullptr;
    double* partials = nullptr;
  };

  void* reserve(std::size_t bytes) {
    if (bytes > partials_bytes_) {
      partials_ = workspace(bytes);
      partials_bytes_ = bytes;
    }
    return partials_;
  }

  static LaunchLimits limits_of(const Kernel& kernel, bool is_on_grid) {
    const std::size_t tensors =
        TensorTable::capacity(TensorTable::words_for(kernel.arrays, is_on_grid));
    return {kernel.tile, tensors, kMaxBlocks, cut_grid};
  }

  template <class Items>
  void place(const void* kernel, const StepArgs& args, const Items& items) {
    const vendor::OnDevice on_device(gpu_);
    ItemTable<typename Items::value_type> table;
    for (std::size_t done = 0; done < items.size(); done += table.count) {
      table.count = static_cast<int>(std::min<std::size_t>(items.size() - done, table.kCapacity));
      std::copy_n(items.begin() + done, table.count, table.items);
      launch({kernel}, divide_up(table.count, kWarp), kWarp, &args, &table);
    }
  }

  void fold(const std::vector<FoldJob>& jobs, const Sides& sides, const double* partials) {
    ItemTable<FoldItem> table;
    for (auto job = jobs.begin(); job != jobs.end();) {
      i64 blocks = 0;
      for (table.count = 0; job != jobs.end() && table.count < table.kCapacity; ++job) {
        const int slices = power_of_two_from(job->parts / kFoldShare, kThreads);
        table.items[table.count++] = {*job, static_cast<u32>(blocks), slices};
        blocks += divide_up(job->count, kThreads / slices);
      }
      launch({fold_sums_kernel()}, blocks, kThreads, &sides, &partials, &table);
    }
  }

  Partials room_for(const Jobs& jobs) {
    Partials room;
    for (const Job& job : jobs) {
      room.tensors += job.batch->tensors.size();
      const int tile = job.kernel.tile;
      for (const Operands& tensor : job.batch->tensors) room.tiles += tiles_in(tensor.size, tile);
    }
    const std::size_t bytes = room.tensors * sizeof(Span) + room.tiles * sizeof(double);
    room.spans = static_cast<Span*>(reserve(bytes));
    room.partials = reinterpret_cast<double*>(room.spans + room.tensors);
    return room;
  }

  void run_tiles(const Jobs& jobs, const void* args, const Partials& room) {
    TensorTable table;
    table.first_tile = 0;
    table.partials = room.partials;
    table.spans = room.spans;
    for (const Job& job : jobs) {
      for (const Launch& each : plan_launches(job.batch->tensors, limits_of(job.kernel, false))) {
        fill(table, job, each);
        launch(job.kernel, each.tiles, kThreads, args, &table);
        table.first_tile += each.tiles;
        if (table.spans) table.spans += each.count;
      }
    }
  }

  static void fill(TensorTable& table, const Job& job, const Launch& launch) {
    const Kernel& kernel = job.kernel;
    const Operands* tensors = &job.batch->tensors[launch.first];
    const Tiling* tilings = launch.tilings.empty() ? nullptr : launch.tilings.data();
    const int count = table.count = static_cast<int>(launch.count);
    table.formats = job.batch->formats;
    TensorTable::Word* word = &table.words[count];
    u32 tile = 0;
    for (int index = 0; index < count; ++index) {
      const Operands& tensor = tensors[index];
      table.words[index].head = {tile, tensor.tensor_index};
      tile += static_cast<u32>(tilings ? tilings[index].tiles : tiles_in(tensor.size, kernel.tile));
      (word++)->size = tensor.size;
      for (u32 rest = kernel.arrays; rest != 0; rest &= rest - 1) {
        (word++)->array = tensor.arrays[__builtin_ctz(rest)];
      }
      if (!tilings) continue;
      std::memcpy(word, &tilings[index], sizeof(Tiling));
      word += TensorTable::kTilingWords;
    }
  }

  template <class... Arguments>
  void launch(const Kernel& kernel, i64 blocks, int threads, const Arguments*... arguments) {
    void* addresses[] = {const_cast<void*>(static_cast<const void*>(arguments))...};
    if (kernel.is_loaded) {
      launcher_.launch_loaded(kernel.entry, blocks, threads, addresses);
    } else {
      launcher_.launch(kernel.entry, blocks, threads, addresses);
    }
  }

  int gpu_;
  vendor::Launcher launcher_;
  std::vector<std::shared_ptr<void>> workspaces_;
  void* partials_ = nullptr;
  std::size_t partials_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Backend> make_backend(int gpu, void* stream) {
  return std::make_unique<GpuBackend>(gpu, stream);
}

Compiled load(int gpu, const std::string& image, int passes) {
  std::vector<std::string> names{"fo_prepare"};
  for (int at = 0; at < passes; ++at) names.push_back("fo_pass" + std::to_string(at));
  const vendor::OnDevice on_device(gpu);
  const std::vector<const void*> kernels = vendor::load(image, names);
  return {kernels.front(), {kernels.begin() + 1, kernels.end()}};
}

}  // namespace fo::gpu
