// Host memory of an exact size, which Python sees as a buffer. torch's pinned allocator rounds each
// request up to a power of two and never gives it back, and Python's mmap keeps a file open.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

namespace fo {

class Pages {
 public:
  // Zeros, or with a descriptor other than -1 that file's contents. Throws OSError.
  Pages(std::size_t bytes, int file);
  ~Pages();
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;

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
