// The parts of fused_optim._C. Their Python signatures are in python/fused_optim/_C.pyi.
#pragma once

#include <pybind11/pybind11.h>

namespace fo {

void define_schemas(pybind11::module_& module);
void define_jit(pybind11::module_& module);
void define_calls(pybind11::module_& module);

}  // namespace fo
