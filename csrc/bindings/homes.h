// Where Python last put each parameter's state. State found anywhere else takes the slow path.
#pragma once

#include <optional>
#include <unordered_map>

#include "bindings/tensors.h"
#include "core/link.h"

namespace fo {

class Homes {
 public:
  struct Home {
    Device device;  // the parameter's
    Route route = Route::kResident;
    // The sum of the addresses of its arrays, or 0 if any memory of the right device will do.
    u64 addresses = 0;
  };

  // Unless `has_cpu_parameters`, those have no entries and are always resident.
  explicit Homes(bool has_cpu_parameters) : has_cpu_parameters_(has_cpu_parameters) {}

  // Holds no reference: if an entry outlives its parameter, the state is still checked against it.
  void set(py::handle param, int gpu, Route route, u64 addresses) {
    homes_[param.ptr()] = {{gpu}, route, addresses};
  }

  std::optional<Home> find(py::handle param, Device device) const {
    if (device.is_cpu() && !has_cpu_parameters_) return Home{};
    const auto found = homes_.find(param.ptr());
    if (found == homes_.end() || found->second.device != device) return std::nullopt;
    return found->second;
  }

 private:
  bool has_cpu_parameters_;
  std::unordered_map<PyObject*, Home> homes_;
};

}  // namespace fo
