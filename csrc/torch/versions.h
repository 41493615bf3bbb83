// Telling autograd that tensors have been written in place.
#pragma once

#include "torch/tensors.h"

namespace fo {

// Call once, after probe_torch.
void probe_versions();

// Does what torch.autograd.graph.increment_version does. That function takes and drops a reference
// to each tensor, which would be a tenth of a step's host time and almost half of scale_'s.
void increment_versions(const py::list& tensors);

}  // namespace fo
