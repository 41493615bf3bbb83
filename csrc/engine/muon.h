// Muon's part of a step, in waves: as many matrices of one shape as the workspace holds.
#pragma once

#include "engine/newton_schulz.h"
#include "engine/worklist.h"

namespace fo {

// As with Updater, construction allocates and run() writes.
class MuonUpdater {
 public:
  MuonUpdater(Worklist& work, const StepArgs& args, std::unique_ptr<Multiplier> multiplier);
  void run();

 private:
  struct Wave {
    NewtonSchulz iteration;
    Batch directions, moves;
  };

  void add_wave(Batch batch, void* workspace);

  Worklist& work_;
  StepArgs args_;
  std::unique_ptr<Multiplier> multiplier_;
  std::vector<Wave> waves_;
};

}  // namespace fo
