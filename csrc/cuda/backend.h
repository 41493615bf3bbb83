// The CUDA side's whole interface. It needs no CUDA header, and no_cuda.cpp stands in for it.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <string>

#include "backend/libraries.h"
#include "backend/transfer_queue.h"

namespace fo::cuda {

// Device memory that may be used on the device's current stream until it is released.
using Allocator = std::shared_ptr<void> (*)(int gpu, std::size_t bytes);

void set_allocator(Allocator allocator);

// The path of one of NVIDIA's libraries. Throws, saying what to install, if there is none.
using Locator = std::string (*)(const char* name);

void set_locator(Locator locator);

// Throws, with the reason, if this build cannot run on that GPU.
std::unique_ptr<Backend> make_backend(int gpu, void* stream);

std::unique_ptr<TransferQueue> make_transfer_queue(int gpu, void* stream, Route route);

// Locks host memory for copies by any GPU, until the result is released. Throws if that is refused.
std::shared_ptr<void> pin(int gpu, void* memory, std::size_t bytes);

std::unique_ptr<Multiplier> make_multiplier(int gpu, void* stream);

// For tests and benchmarks, which run both ways of multiplying on one Hopper GPU.
enum class SymmetricKernelUse { kNever, kWhereItGains, kAlways };
void use_symmetric_kernel(SymmetricKernelUse use);

NormalSource make_normal_source(int gpu, void* stream, u64 seed);

std::pair<int, int> nvrtc_version();
std::vector<int> nvrtc_architectures();

// A cubin if the options name a real architecture, and otherwise PTX. An error holds NVRTC's log.
std::string compile(const std::string& source, const std::map<std::string, std::string>& headers,
                    const std::vector<std::string>& options);

// What compile() made of cuda/traced.cuh. It stays loaded.
Compiled load(int gpu, const std::string& image, int sweeps);

}  // namespace fo::cuda
