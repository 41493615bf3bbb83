// What python/fused_optim/_jit needs in order to compile and load a traced rule.
#pragma once

#include <pybind11/pybind11.h>

namespace fo {

void define_jit(pybind11::module_& module);

}  // namespace fo
