// Each device's products and normal numbers. Where no vendor's library gives them, they come
// from fused_optim/_runtime/libraries.py.
#pragma once

#include <memory>
#include <string>

#include "torch/tensors.h"
#include "vendor/libraries.h"

namespace fo {

// Python calls this once, with that module and with admit(gpu), which throws unless the GPU may be
// used.
void connect_to_python(py::object libraries, py::object admit);

// Throws unless the GPU passes the self-check, which runs the first time if this build needs one.
void admit(int gpu);

// Making and destroying these two objects needs the GIL. Using them does not.
std::unique_ptr<Multiplier> multiplier_for(Device device);
NormalSource normal_source_for(Device device, u64 seed);

// The vendor's Locator. It takes the GIL for itself.
std::string locate_library(const char* name);

}  // namespace fo
