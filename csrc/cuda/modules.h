// Kernels that were loaded at run time. cuda/backend.h has load().
#pragma once

#include "core/portable.h"

namespace fo::cuda {

// On the current GPU.
void launch_compiled(const void* function, u32 blocks, u32 threads, void* stream, void** arguments);

}  // namespace fo::cuda
