// What a device must offer.
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <vector>

#include "core/device.h"
#include "passes/pass.h"
#include "passes/prepare.h"
#include "rules/sweeps.h"

namespace fo {

// What the host needs to know of a sweep: see rules/sweeps.h.
struct SweepKind {
  Space space;
  bool is_on_grid;
  std::vector<Slot> sums;  // among its outputs
  Outline outline;
};

// The code of one pass or one preparation, for one device and one variant of formats. It is the
// same kind of handle whether the code was built into the module or compiled from a traced rule.
struct Kernel {
  const void* entry = nullptr;
  int sums = 0;                      // how many sums the pass takes of each tensor
  const void* fold = nullptr;        // the code that combines the tiles' sums
  const SweepKind* sweep = nullptr;  // set by the caller, and then the two above are not used
  // The rest is for GPUs.
  u32 arrays = 0;          // a bit for each of Operands::arrays that its launch table holds
  int tile = 0;            // elements for each block
  bool is_loaded = false;  // loaded at run time, so only the driver API can launch it
};

// The entry points of one variant of a traced rule, loaded for one device.
struct Compiled {
  const void* prepare;
  std::vector<const void*> sweeps;
};

// Tensors that one kernel can serve.
struct Batch {
  Formats formats;
  std::vector<Operands> tensors;
};

struct Job {
  Kernel kernel;
  const Batch* batch;
};

using Jobs = std::vector<Job>;

// One device, for the length of one call. `args` points to the Args that all the jobs share.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual Device device() const = 0;

  // The built-in kernels, by their index in passes/catalog.h.
  virtual Kernel prepare_kernel(int rule) = 0;
  virtual Kernel pass_kernel(int pass, Formats formats) = 0;

  // For an entry point of a Compiled. `sweep` is null for the one that prepares.
  virtual Kernel loaded_kernel(const void* entry, const SweepKind*, Formats) { return {entry}; }

  // Device memory that lives as long as the backend.
  virtual void* workspace(std::size_t bytes) = 0;

  // Allocates what reduce(jobs) needs, so that memory cannot run out halfway through a step.
  virtual void reserve(const Jobs& jobs) = 0;

  // Advances each tensor's step count and derives its scalars.
  virtual void prepare(const Jobs& jobs, const void* args, const std::vector<Options>& options) = 0;

  // Calls place_shard() for each.
  virtual void place_shards(const StepArgs& args, const std::vector<ShardPlace>& shards) = 0;

  // Copies each into its tensor's record.
  virtual void place_frames(const StepArgs& args, const std::deque<Frame>& frames) = 0;

  // Runs a sweep, and folds its sums into their slots.
  virtual void sweep(const Job& job, const StepArgs& args) = 0;

  // Allocates what sweep(job) needs.
  virtual void reserve_sweep(const Job& job) = 0;

  // Runs passes that have no sums.
  virtual void run(const Jobs& jobs, const void* args) = 0;

  // Runs one pass that has sums, combines them in a fixed order and gives them to its finish().
  virtual void reduce(const Jobs& jobs, const void* args, Scope scope) = 0;

  // Makes `calls`, which run many short passes with little in between.
  virtual void in_quick_succession(const std::function<void()>& calls) { calls(); }
};

}  // namespace fo
