// Making a Formula from Python's description, and evaluating it on a device.
#pragma once

#include <string>

#include "planner/call.h"

namespace fo {

// A call is the name of a function, and the numbers of its arguments.
Formula make_formula(int inputs, const std::vector<std::pair<std::string, std::vector<int>>>& calls,
                     const std::vector<int>& outputs);

// An input is a float or a tensor of one element. An output is a float64 tensor on that device.
void evaluate_on(Formula formula, int gpu, const py::list& inputs, const py::list& outputs);

}  // namespace fo
