// A wave is as many matrices of one shape as the scratch holds. A program with an iteration takes
// one wave through all its stages before the next.
#pragma once

#include "engine/worklist.h"

namespace fo {

struct Wave {
  const Program* program;
  NewtonSchulz iteration;
  // The wave's tensors with their own arrays, with the scratch as output, and with it as input.
  Batch plain, to_scratch, from_scratch;

  const Batch& batch_for(const Stage& stage) const {
    if (stage.role_of(kOutput) == kScratch) return to_scratch;
    return stage.role_of(kInput) == kScratch ? from_scratch : plain;
  }
};

// Of the entries whose program has an iteration. Allocates the scratch, and adds options to `work`.
std::vector<Wave> make_waves(Worklist& work);

}  // namespace fo
