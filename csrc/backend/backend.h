// What a device must offer.
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <vector>

#include "backend/arrays.h"
#include "backend/launches.h"
#include "core/device.h"
#include "passes/formula.h"
#include "passes/judge.h"

namespace fo {

// The code of one pass or one preparation, for one device and one variant of formats. It is the
// same kind of handle whether the code was built into the module or compiled from a traced rule.
struct Kernel {
  const void* entry = nullptr;
  const void* finish = nullptr;  // for a norm, the code that combines the tiles' sums
  // The rest is for GPUs.
  u32 arrays = 0;          // a bit for each of Operands::arrays that its launch table holds
  int tile = 0;            // elements for each block
  bool is_loaded = false;  // loaded at run time, so only the driver API can launch it
};

// The entry points of one variant of a traced rule, loaded for one device.
struct Compiled {
  const void* prepare;
  std::vector<const void*> passes;
};

// Tensors that one kernel can serve.
struct Batch {
  Formats formats;
  std::vector<Operands> tensors;
  Arrays arrays = {};  // for the host; backends do not read it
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

  // For an entry point of a Compiled.
  virtual Kernel loaded_kernel(const void* entry, Outline, Formats) { return {entry}; }

  // Device memory that lives as long as the backend.
  virtual void* workspace(std::size_t bytes) = 0;

  virtual void judge(const JudgeArgs& args) = 0;
  virtual void evaluate(const Formula& formula) = 0;

  // Advances each tensor's step count and derives its scalars.
  virtual void prepare(const Jobs& jobs, const void* args, const std::vector<Options>& options) = 0;

  // Calls place_shard() for each.
  virtual void place_shards(const StepArgs& args, const std::vector<ShardPlace>& shards) = 0;

  // Copies each into its tensor's record.
  virtual void place_frames(const StepArgs& args, const std::deque<Frame>& frames) = 0;

  // Cuts up one of a rule's passes, and allocates what it needs, so that memory cannot run out
  // halfway through a step.
  virtual Launches plan(const Job& job, const PassShape& pass, const Sides& sides) = 0;

  // Runs that pass, and folds its sums into their slots.
  virtual void run(const Job& job, const PassShape& pass, const Launches& launches,
                   const StepArgs& args) = 0;

  // Runs passes that belong to no rule, and have no sums.
  virtual void run(const Jobs& jobs, const void* args) = 0;

  // Takes a norm: combines the tiles' sums in a fixed order, and gives them to the pass's finish().
  virtual void reduce(const Jobs& jobs, const void* args, Scope scope) = 0;

  // Makes `calls`, which run many short passes with little in between.
  virtual void in_quick_succession(const std::function<void()>& calls) { calls(); }
};

}  // namespace fo
