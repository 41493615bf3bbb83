// One optimizer step: its plan, and an executor for each part of that.
#pragma once

#include "engine/executor.h"
#include "planner/plan.h"

namespace fo {

// GradientScaling as Python gives it. Each of the first three is a float or a one-element tensor.
struct ScalingInputs {
  py::object norm, loss_scale, overflow;
  double max_norm;
  bool skip_nonfinite;
};

// Tensors for a step to write, each on the device where its part's state is.
struct StepOutputs {
  py::object grad_norm, skipped;  // of the first part; grad_norm may be None
  // Each is empty, or has a tensor for each part with a row for each of its parameters. With
  // `sums`, what follows an exchange is left for turn 1.
  py::list ratios, sums;
  // Empty, or a tensor for each part with one more than its side_sum_count. Then each sweep is left
  // for its own turn.
  py::list side_sums;
};

// The phases are Call::norm if one is needed, prepare(), both updates, and wait().
class Step : public Plan {
 public:
  using Plan::Plan;

  // Whether an update will call Python, for matrix products on the CPU.
  bool calls_back() const;

  // Leaves the iteration to the caller for the parameters at these positions. Each has its wave's
  // first turn, and a bfloat16 tensor that is laid out as its weights are. Comes before prepare().
  void delegate(const std::unordered_map<u32, std::pair<int, py::object>>& delegations);

  // Allocates all that the step needs, and only then advances the counts. For an offloaded part,
  // make_ring(gpu, route, bytes that would travel) returns a tensor of bytes.
  void prepare(const ScalingInputs& scaling, const StepOutputs& outputs, py::handle make_ring);

  // Whether anything may have been written.
  bool has_started() const { return has_started_; }

  // For the turns, see Executor::update.
  void update_resident(int turn);

  // Both in one call, for turn 0, which lets go of the GIL once: getting it back can take
  // milliseconds.
  void prepare_and_update_resident(const ScalingInputs& scaling, const StepOutputs& outputs,
                                   py::handle make_ring);

  // These two need no GIL, and may be called on any thread.
  void update_offloaded(int turn);
  void wait();

 private:
  void make_executors(const ScalingInputs& scaling, const StepOutputs& outputs,
                      py::handle make_ring);
  std::unique_ptr<Windows> windows_for(const Worklist& work, py::handle make_ring);

  bool has_started_ = false;
  std::deque<Executor> executors_;
};

}  // namespace fo
