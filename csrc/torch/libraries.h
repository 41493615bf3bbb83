// Each device's products and normal numbers. The CPU's are in fused_optim/_runtime/libraries.py.
#pragma once

#include <memory>
#include <string>

#include "backend/libraries.h"
#include "torch/tensors.h"

namespace fo {

// Making and destroying these two objects needs the GIL. Using them does not.
std::unique_ptr<Multiplier> multiplier_for(Device device);
NormalSource normal_source_for(Device device, u64 seed);

// The Context's Locator. It takes the GIL for itself.
std::string locate_library(const char* name);

}  // namespace fo
