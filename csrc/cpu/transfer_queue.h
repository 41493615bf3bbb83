// Offload's copies between two places in host memory, so that tests can run the pipeline with no
// GPU. Other threads make the copies, as late as a test asks for.
#pragma once

#include <memory>

#include "backend/transfer_queue.h"

namespace fo::cpu {

// `threads` are for the kernels of Route::kHostStateGpuUpdate, which run on the CPU here.
std::unique_ptr<TransferQueue> make_transfer_queue(Route route, int threads);

// How long each chunk's copies wait before they start, into the ring and out of it.
void delay_copies(int inward_microseconds, int outward_microseconds);

}  // namespace fo::cpu
