// Opening NVIDIA's libraries on first use, so that a missing one fails only what needs it.
#pragma once

#include <atomic>
#include <stdexcept>
#include <string>

#include "cuda/declarations.h"

namespace fo::cuda {

class Library {
 protected:
  // `name` is as the Locator knows it, or null for the driver.
  explicit Library(const char* name);
  void* find(const char* symbol) const;

 private:
  void* handle_;
};

#define FO_FUNCTION(name, result, ...) \
  result (*name)(__VA_ARGS__) = reinterpret_cast<result (*)(__VA_ARGS__)>(find(#name));
#define FO_CONSTANT(name, theirs, value) static constexpr int name = value;

struct DriverApi : Library {
  // Throws if the driver is too old.
  DriverApi();
  FO_DRIVER_FUNCTIONS(FO_FUNCTION)
  FO_DRIVER_CONSTANTS(FO_CONSTANT)
};

struct NvrtcApi : Library {
  NvrtcApi() : Library("nvrtc") {}
  FO_NVRTC_FUNCTIONS(FO_FUNCTION)
};

struct CublasApi : Library {
  CublasApi() : Library("cublasLt") {}
  FO_CUBLAS_FUNCTIONS(FO_FUNCTION)
  FO_CUBLAS_CONSTANTS(FO_CONSTANT)
};

struct CurandApi : Library {
  CurandApi() : Library("curand") {}
  FO_CURAND_FUNCTIONS(FO_FUNCTION)
  FO_CURAND_CONSTANTS(FO_CONSTANT)
};

#undef FO_FUNCTION
#undef FO_CONSTANT

// Takes no lock, because the Locator waits for the GIL. Two threads may both open it, harmlessly.
template <class Api>
const Api& opened() {
  static std::atomic<const Api*> api{nullptr};
  if (!api) api = new Api();
  return *api;
}

}  // namespace fo::cuda
