#include "torch/host_buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include "vendor/streams.h"

namespace fo {

HostBuffer::HostBuffer(std::size_t bytes, int file) : bytes_(bytes), process_(getpid()) {
  const int sharing = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
  memory_ = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, sharing, file, 0);
  if (memory_ == MAP_FAILED) {
    PyErr_SetFromErrno(PyExc_OSError);
    throw pybind11::error_already_set();
  }
  if (file < 0) madvise(memory_, bytes, MADV_HUGEPAGE);  // fewer pages to fault in and to pin
}

HostBuffer::~HostBuffer() {
  // A forked child never had pinned pages, and may have something else at their address.
  const bool is_mapped = !pin_ || getpid() == process_;
  pin_.reset();
  if (is_mapped) munmap(memory_, bytes_);
}

void HostBuffer::pin(int gpu) {
  pin_ = vendor::pin(gpu, memory_, bytes_);
  // Forking a DataLoader's worker would copy every pinned page or, on older kernels, part the
  // process from the pages that the GPU reaches.
  madvise(memory_, bytes_, MADV_DONTFORK);
}

pybind11::buffer_info HostBuffer::buffer() const {
  return {static_cast<unsigned char*>(memory_), static_cast<pybind11::ssize_t>(bytes_)};
}

}  // namespace fo
