// The CUDA side's whole interface. It needs no CUDA header, and no_cuda.cpp stands in for it.
#pragma once

#include <cstddef>
#include <memory>

#include "core/link.h"

namespace fo::cuda {

// Device memory that may be used on the device's current stream until it is released.
using Allocator = std::shared_ptr<void> (*)(int gpu, std::size_t bytes);

void set_allocator(Allocator allocator);

// Throws, with the reason, if this build cannot run on that GPU.
std::unique_ptr<Backend> make_backend(int gpu, void* stream);

std::unique_ptr<Link> make_link(int gpu, void* stream, Route route);

// Locks host memory for copies by any GPU, until the result is released. Throws if that is refused.
std::shared_ptr<void> pin(int gpu, void* memory, std::size_t bytes);

}  // namespace fo::cuda
