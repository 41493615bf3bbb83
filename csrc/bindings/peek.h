// Shortcuts that look into torch's objects, at positions found by probing a tensor at import.
// Where the probe finds nothing, each does the slow thing or nothing. No address, shape or dtype is
// ever read this way.
#pragma once

#include <vector>

#include "bindings/tensors.h"

namespace fo {

// Call once, after connect_to_torch.
void probe_torch();

// Whether torch holds the negatives of the tensor's values, which a View cannot tell. Asking torch
// lets go of the GIL, which another thread may then keep for milliseconds, so this looks at the
// flag first.
bool is_negated(py::handle tensor);

// A tensor's description lies at the end of a chain of three objects (Python's, torch's, the
// storage's), and waiting for each link in turn would be half of a step's host time. Taking one
// link of many chains at once lets the waits overlap. Both pass over null and other objects.
void prefetch_tensors(const std::vector<py::handle>& objects);
void prefetch_dicts(const std::vector<py::handle>& objects);

}  // namespace fo
