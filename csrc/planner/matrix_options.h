// Reading and checking the options of a group whose rule iterates on matrices.
#pragma once

#include <functional>
#include <string>

#include "engine/matrices.h"
#include "torch/tensors.h"

namespace fo {

// Whether read_matrix_options looks at this interned key.
bool is_matrix_key(py::handle key);

// find(key) gives an option's value, or null. Throws ValueError or TypeError, whose message ends
// its first clause with `where`.
MatrixOptions read_matrix_options(const std::function<py::object(py::handle)>& find,
                                  const std::string& where);

}  // namespace fo
