// Where Python last put each parameter's state. State found anywhere else takes the slow path.
#pragma once

#include <optional>
#include <unordered_map>

#include "backend/transfer_queue.h"
#include "torch/tensors.h"

namespace fo {

class StateLocations {
 public:
  struct Location {
    Device device;  // the parameter's
    Route route = Route::kResident;
    // The sum of the addresses of its arrays, or 0 if any memory of the right device will do.
    u64 addresses = 0;
  };

  // Without `has_cpu_parameters`, CPU parameters need no entries and are always resident.
  explicit StateLocations(bool has_cpu_parameters) : has_cpu_parameters_(has_cpu_parameters) {}

  // Holds no reference: if an entry outlives its parameter, the state is still checked against it.
  void set(py::handle param, int gpu, Route route, u64 addresses) {
    locations_[param.ptr()] = {{gpu}, route, addresses};
  }

  std::optional<Location> find(py::handle param, Device device) const {
    if (device.is_cpu() && !has_cpu_parameters_) return Location{};
    const auto found = locations_.find(param.ptr());
    if (found == locations_.end() || found->second.device != device) return std::nullopt;
    return found->second;
  }

 private:
  bool has_cpu_parameters_;
  std::unordered_map<PyObject*, Location> locations_;
};

}  // namespace fo
