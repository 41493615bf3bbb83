// Host memory of an exact size, which Python sees as a buffer. torch's pinned allocator rounds each
// request up to a power of two and never gives it back, and Python's mmap keeps a file open.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

namespace fo {

class HostBuffer {
 public:
  // Maps the file that has this descriptor, or zeros if `file` is -1. Throws OSError.
  HostBuffer(std::size_t bytes, int file);
  ~HostBuffer();
  HostBuffer(const HostBuffer&) = delete;
  HostBuffer& operator=(const HostBuffer&) = delete;

  // Throws RuntimeError if the driver refuses, and leaves the memory as it was.
  void pin(int gpu);

  pybind11::buffer_info buffer() const;

 private:
  void* memory_;
  std::size_t bytes_;
  std::shared_ptr<void> pin_;
  int process_;
};

}  // namespace fo
