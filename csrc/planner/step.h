// One optimizer step: its plan, and an executor for each of the plan's worklists.
#pragma once

#include "engine/executor.h"
#include "planner/plan.h"

namespace fo {

// JudgeArgs as Python gives them. The tensors to write are on that GPU, or for -1 on the CPU.
struct JudgeInputs {
  int gpu;
  py::object skipped_steps, history;  // the second may be None
  double deviations;
  py::object norm, loss_scale, verdict;
};

struct StepInputs {
  // GradientScaling as Python gives it. The first three are floats or one-element tensors.
  py::object norm, loss_scale, overflow;
  double max_norm;
  bool skip_nonfinite, takes_statistics;
  // Whether the worklists that have a block are left to Step::update_block.
  bool leaves_blocks;
  // Tensors to write, on the device of the first worklist's state. grad_norm may be None.
  py::object grad_norm, skipped;
  // Gives offloaded worklists their rings and queues: see _state/staging.py.
  py::object staging;
  // Given if the step may be skipped.
  std::optional<JudgeInputs> judged;
};

// In order: Call::norm if one is needed, start(), start_offloaded(), any resume(), and wait().
class Step : public Plan {
 public:
  using Plan::Plan;

  // Whether an update will call Python, for matrix products on the CPU.
  bool calls_back() const;

  // A parameter that goes to an owner has the number of its wave, a bfloat16 tensor for its
  // direction that is laid out as its weights are, and a share if it is a shard of its matrices.
  using Delegated = std::tuple<int, py::object, std::optional<Share>>;

  // Before start(), these two make stages wait for the programs' exchanges. The second takes
  // parameters by their positions. It returns those whose program looks at matrices that cannot be
  // taken apart, and the step must then be refused.
  void exchange_sums() { exchanges_sums_ = true; }
  std::vector<u32> delegate(const std::unordered_map<u32, Delegated>& delegations);

  // Allocates all that the step needs. Only then it judges the step, advances the counts, and runs
  // on resident state the stages that wait for nothing. It lets go of the GIL once, since getting
  // that back can take milliseconds.
  void start(const StepInputs& inputs);

  // Whether anything may have been written.
  bool has_started() const { return has_started_; }

  // Whether update_weights() and then update_state() may take the place of update_block().
  bool has_halves(std::size_t worklist) const { return executors_.at(worklist).has_halves(); }

  // These five need no GIL, and may be called on any thread.
  void update_block(std::size_t worklist) { executors_.at(worklist).update({}); }
  void update_weights(std::size_t worklist) { executors_.at(worklist).update(kWeightsTurn); }
  void update_state(std::size_t worklist) { executors_.at(worklist).update(kStateTurn); }
  void start_offloaded() { update_offloaded({}); }
  void wait();

  // Runs the stages that follow an exchange. For a delegated wave, it can run those before it too.
  void resume(int exchange, int wave, bool is_after);

  // Sides::sums of each worklist, as float64 tensors. None stands for one that has no sums.
  const py::list& sums() const { return sums_; }

  // The index of a parameter's worklist, and for each slot the first and the count of its runs.
  using Places = std::pair<std::size_t, std::vector<std::vector<std::pair<i64, i64>>>>;

  // By id(parameter), for the slots that are summed before that exchange and after the last. It has
  // the parameters of one delegated wave, or with -1 those whose programs do not iterate.
  std::unordered_map<u64, Places> places(int exchange, int wave) const;

  // For each worklist, the parameter of each column, and a tensor with a row for each of some slots
  // of the sums over whole tensors. That tensor keeps no other sums alive. A negative `first`
  // counts from the end.
  py::list tensor_sums(int first, int count) const;

 private:
  void add_executor(Worklist& work, const StepInputs& inputs);
  void judge(const StepInputs& inputs);
  GradientScaling scaling_on(Device device, const StepInputs& inputs, py::handle overflow);
  // The memory of a tensor that the kernels write, or null for None.
  template <class T>
  T* output(py::handle tensor, Device device, i64 count = 1);
  std::unique_ptr<Windows> windows_for(const Worklist& work, py::handle staging);
  void update_offloaded(Turn turn);

  bool exchanges_sums_ = false, has_started_ = false;
  py::list sums_;
  std::deque<Executor> executors_;
};

}  // namespace fo
