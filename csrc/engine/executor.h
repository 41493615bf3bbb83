// Runs the programs of one worklist, wherever its state is.
#pragma once

#include <deque>

#include "engine/waves.h"
#include "engine/windows.h"

namespace fo {

// Construction allocates and the methods write. So a step on several devices can make all its
// executors first, and running out of memory then changes nothing.
class Executor {
 public:
  // Whatever `args` points to is on the device of the state. The executor supplies its scalars, and
  // its sums or side sums unless the caller gives those in order to exchange them. `multiplier` is
  // for the parameters' device, and is given if the worklist has matrices.
  Executor(Worklist& work, std::unique_ptr<Windows> windows, const StepArgs& args,
           std::unique_ptr<Multiplier> multiplier);
  Executor(const Executor&) = delete;

  // Decides whether the step is skipped, advances the counts and derives each tensor's scalars.
  void prepare();

  // Runs the stages of one turn. Turn 0 has all but those that wait for the caller: what follows an
  // exchange of sums is turn 1, each delegated wave has two turns, and a sweep has its own turn if
  // the caller exchanges its sums. May be called on any thread.
  void update(int turn);

  void wait() { windows_->wait(); }

 private:
  void add_tasks(const Program& program, const Batch& batch, const Wave* wave);
  void make_sides();
  void overlap_waves();
  void run(const Task& task);

  Worklist& work_;
  std::unique_ptr<Multiplier> multiplier_;
  StepArgs args_;
  bool exchanges_;  // whether the caller adds the sums of other ranks
  std::vector<Wave> waves_;
  std::deque<Batch> emptied_;  // kConclude goes over no elements
  Jobs prepares_;
  std::vector<Task> tasks_;
  std::unique_ptr<Windows> windows_;  // last, since its destructor waits for the tasks
};

}  // namespace fo
