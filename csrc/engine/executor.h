// Runs the programs of one worklist, wherever its state is.
#pragma once

#include "engine/waves.h"
#include "engine/windows.h"

namespace fo {

// Construction allocates and the methods write. So a step on several devices can make all its
// executors first, and running out of memory then changes nothing.
class Executor {
 public:
  struct Wishes {
    bool exchanges_sums = false;  // otherwise no stage waits for an exchange of sums
    bool takes_statistics = false;
    // Gives the memory for that many sums, on the device of the state. By default it is workspace.
    std::function<double*(i64 count)> make_sums = {};
  };

  // `multiplier` is for the parameters' device, and is given if the worklist has matrices.
  Executor(Worklist& work, std::unique_ptr<Windows> windows, std::unique_ptr<Multiplier> multiplier,
           const Wishes& wishes);
  Executor(const Executor&) = delete;

  // Decides whether the step is skipped, advances the counts and derives each tensor's scalars.
  // `scaling` points to the device of the state.
  void prepare(const GradientScaling& scaling);

  // Runs the tasks of one turn. May be called on any thread.
  void update(Turn turn);

  bool has_halves() const { return has_halves_; }

  void wait() { windows_->wait(); }

  // How many slots the sums over whole tensors have. Any statistics are the last of them.
  int tensor_slots() const { return tensor_slots_; }

  const std::vector<Wave>& waves() const { return waves_; }

 private:
  void make_records();
  void make_sides(const Wishes& wishes);
  void add_task(const Program& program, const Stage& stage, const Batch& batch, Turn turn);
  void add_waves();
  void add_halves();

  Worklist& work_;
  std::unique_ptr<Multiplier> multiplier_;
  std::vector<Wave> waves_;
  StepArgs args_{};
  int tensor_slots_ = 0;
  bool has_halves_ = false;
  std::optional<int> first_statistic_;
  Jobs prepares_;
  std::vector<Task> tasks_;
  std::unique_ptr<Windows> windows_;  // last, since its destructor waits for the tasks
};

}  // namespace fo
