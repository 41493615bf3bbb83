// A window is some tensors, or pieces of them, whose arrays are all on the device that computes.
// State that is beside its parameters makes one window, and offloaded state makes many.
#pragma once

#include "engine/program.h"

namespace fo {

// The stretch of a step that follows that many exchanges. Each delegated wave has its own turns.
struct Turn {
  int exchanges = 0;
  int wave = -1;

  bool operator==(const Turn& other) const {
    return exchanges == other.exchanges && wave == other.wave;
  }
};

// These two turns may take the place of the first, if the executor has halves.
inline constexpr Turn kWeightsTurn{-2}, kStateTurn{-1};

// One stage of a program for one batch of tensors, or else the products of one wave.
struct Task {
  Turn turn;
  const NewtonSchulz* products;
  const Program* program = nullptr;
  const Stage* stage = nullptr;
  PassShape pass = {};
  Job job = {};
  Launches launches = {};  // if it runs on its whole batch at once

  bool goes_over_elements() const { return stage && stage->space == Space::kElements; }

  // The Roles of the arrays that it writes, and of those that it reads.
  u16 writes() const { return stage->writes | (stage->writes & kWeights ? kAverages : 0); }
  u16 reads() const {
    return stage->reads | (writes() & kAverages) |
           (pass.outline.takes_statistics ? kGradient | kWeights : 0);
  }
};

class Windows {
 public:
  virtual ~Windows() = default;

  // The device of the step counts, of each tensor's scalars and of the side spaces.
  virtual Backend& backend_of_state() = 0;

  // The device on which a task goes over its elements.
  virtual Backend& backend_for(const Task& task) = 0;

  // Whether a tensor may be cut up, so that the sums of its pieces must be added.
  virtual bool cuts_tensors() const = 0;

  // Allocates all that run() will need. Both arguments outlive the calls of run().
  virtual void plan(std::vector<Task>& tasks, const StepArgs& args) = 0;

  // Takes a task that goes over the elements through its windows. Later stages see the result.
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

  void plan(std::vector<Task>& tasks, const StepArgs& args) override {
    args_ = &args;
    for (Task& task : tasks) {
      if (task.goes_over_elements()) task.launches = backend_.plan(task.job, task.pass, args.sides);
    }
  }

  void run(const Task& task) override { backend_.run(task.job, task.pass, task.launches, *args_); }

 private:
  Backend& backend_;
  const StepArgs* args_ = nullptr;
};

}  // namespace fo
