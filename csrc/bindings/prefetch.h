// Warms the cache for reading many Python objects.
//
// A tensor's description lies at the end of a chain of three objects (Python's, torch's, the
// storage's), and waiting for each link in turn would be half of a step's host time. Taking one
// link of many chains at once lets the waits overlap. These are hints: no result depends on them.
#pragma once

#include <vector>

#include "bindings/tensors.h"

namespace fo {

// Finds where this torch keeps the links. Call once; if it fails to, no tensor is prefetched.
void calibrate_prefetch();

// Both pass over null handles and objects of other types.
void prefetch_tensors(const std::vector<py::handle>& objects);
void prefetch_dicts(const std::vector<py::handle>& objects);

}  // namespace fo
