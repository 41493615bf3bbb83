// What a device must offer. Passes and rules are named by their index in passes/catalog.h.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "core/operands.h"

namespace fo {

// One variant of a rule that was compiled at run time, loaded for one device.
struct Compiled {
  void* prepare;
  void* update;
  int states;
};

// Tensors that one kernel can serve.
struct Batch {
  Formats formats;
  std::vector<Operands> tensors;
  const Compiled* compiled = nullptr;
};

// In place of a rule, or of its Update pass: the one that a batch brings as `compiled`.
inline constexpr int kTraced = -2;

struct Job {
  int kernel;  // a pass, or in Backend::prepare a rule
  const Batch* batch;
};

using Jobs = std::vector<Job>;

// One device, for the length of one call. `args` points to the Args that all the jobs share.
class Backend {
 public:
  virtual ~Backend() = default;

  // Device memory that lives as long as the backend.
  virtual void* workspace(std::size_t bytes) = 0;

  // Allocates what reduce(jobs) needs, so that memory cannot run out halfway through a step.
  virtual void reserve(const Jobs& jobs) = 0;

  // Advances each tensor's step count and derives its scalars.
  virtual void prepare(const Jobs& jobs, const void* args, const std::vector<Options>& options) = 0;

  // Runs passes that have no sums.
  virtual void run(const Jobs& jobs, const void* args) = 0;

  // Runs one pass that has sums, combines them in a fixed order and gives them to its finish().
  virtual void reduce(const Jobs& jobs, const void* args, Scope scope) = 0;

  // Makes `calls`, which run many short passes with little in between.
  virtual void in_quick_succession(const std::function<void()>& calls) { calls(); }
};

}  // namespace fo
