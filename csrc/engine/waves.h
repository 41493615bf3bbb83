// A wave is as many matrices of one shape as the iteration's workspace holds. The waves go through
// the program one after another. If a tensor holds several matrices, each acts as a tensor of its
// own, which is called a section.
#pragma once

#include "engine/worklist.h"

namespace fo {

struct Wave {
  const Program* program;
  Batch batch;
  // A delegated wave has a number instead, and the caller does the owner's part. It has whole
  // tensors, whose gain is left to the owner, unless the program looks at matrices.
  std::optional<NewtonSchulz> iteration;
  int number = -1;
};

// Of the entries whose program runs in waves. Allocates the directions, plans the products, and
// adds the sections and the fitted options to `work`. If waves `overlap`, they alternate between
// two workspaces, so that one wave's may be filled while the wave before is still being multiplied.
std::vector<Wave> make_waves(Worklist& work, Multiplier& multiplier, bool overlap);

}  // namespace fo
