// Converting one tensor between float32 and a stored format, with the kernels' own code.
// Each function takes tensors of one dense layout, and the number of CPU threads.
#pragma once

#include "torch/tensors.h"

namespace fo {

// Rounds without random numbers.
void encode_state(py::handle plain, Encoding encoding, py::handle codes, py::handle scales,
                  bool is_signed, int threads);
void decode_state(py::handle plain, Encoding encoding, py::handle codes, py::handle scales,
                  bool is_signed, int threads);

// Writes `plain` into a parameter and its master, as a step does.
void encode_weights(py::handle plain, py::handle param, py::handle master, int threads);

// Writes into `plain` the weights that the next step would start from.
void decode_weights(py::handle plain, py::handle param, py::handle master, int threads);

}  // namespace fo
