// The GPU backend's whole interface. It needs no vendor's header, and no_gpu.cpp stands in for it.
#pragma once

#include <memory>
#include <string>

#include "backend/transfer_queue.h"
#include "vendor/libraries.h"

namespace fo::gpu {

void set_allocator(Allocator allocator);

// Throws, with the reason, if this build cannot run on that GPU.
std::unique_ptr<Backend> make_backend(int gpu, void* stream);

std::unique_ptr<TransferQueue> make_transfer_queue(int gpu, void* stream, Route route);

// What vendor::compile() made of gpu/traced.cuh. It stays loaded.
Compiled load(int gpu, const std::string& image, int passes);

}  // namespace fo::gpu
