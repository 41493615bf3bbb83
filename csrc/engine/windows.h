// A window is some tensors, or pieces of them, whose arrays are all on the device that computes.
// State that is beside its parameters makes one window, and offloaded state makes many.
#pragma once

#include "engine/program.h"
#include "passes/prepare.h"

namespace fo {

// One stage of a program, for one batch of tensors.
struct Task {
  const Program* program;
  const Stage* stage;
  const Batch* batch;
  int turn;  // see Executor::update
  const NewtonSchulz* iteration = nullptr;
  Kernel kernel = {};

  // Runs a pass, a sum or a sweep.
  void run_on(Backend& backend, const Batch& window, const StepArgs& args) const {
    if (stage->action == Stage::kSweep) {
      backend.sweep({kernel, &window}, args);
    } else if (stage->action == Stage::kSum) {
      backend.reduce({{kernel, &window}}, &args, Scope::kEachTensor);
    } else {
      backend.run({{kernel, &window}}, &args);
    }
  }

  // Allocates what run_on will need.
  void reserve_on(Backend& backend, const Batch& window) const {
    if (stage->action == Stage::kSweep) backend.reserve_sweep({kernel, &window});
    if (stage->action == Stage::kSum) backend.reserve({{kernel, &window}});
  }
};

class Windows {
 public:
  virtual ~Windows() = default;

  // The device of the step counts and of each tensor's scalars.
  virtual Backend& backend_of_state() = 0;

  // The device on which a task goes over its elements.
  virtual Backend& backend_for(const Task& task) = 0;

  // Whether a tensor may be cut up, so that its sums must wait in StepArgs::sums until all are in.
  virtual bool cuts_tensors() const = 0;

  // Allocates all that run() will need. Both arguments outlive the calls of run().
  virtual void plan(const std::vector<Task>& tasks, const StepArgs& args) = 0;

  // Takes one of those tasks through its windows. Later stages of its program see the result.
  virtual void run(const Task& task) = 0;

  // Makes later tasks wait for what has been put on the caller's stream since plan().
  virtual void follow_caller() {}

  // Returns when nothing is left that the caller's stream does not order.
  virtual void wait() {}
};

class OneWindow final : public Windows {
 public:
  explicit OneWindow(Backend& backend) : backend_(backend) {}

  Backend& backend_of_state() override { return backend_; }
  Backend& backend_for(const Task&) override { return backend_; }
  bool cuts_tensors() const override { return false; }

  void plan(const std::vector<Task>& tasks, const StepArgs& args) override {
    args_ = &args;
    for (const Task& task : tasks) {
      if (task.stage->goes_over_elements()) task.reserve_on(backend_, *task.batch);
    }
  }

  void run(const Task& task) override { task.run_on(backend_, *task.batch, *args_); }

 private:
  Backend& backend_;
  const StepArgs* args_ = nullptr;
};

}  // namespace fo
