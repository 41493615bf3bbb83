// What a step and an op have in common: worklists, and the Python objects behind their pointers.
#pragma once

#include <deque>
#include <optional>

#include "engine/worklist.h"
#include "torch/tensors.h"

namespace fo {

class Call {
 public:
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  // CUDA ordinals, and -1 for the CPU. A `part` is a position in this list. A GPU stands in it once
  // for each route.
  std::vector<int> devices() const;

  std::size_t count(std::size_t part) const { return origins(part).size(); }

  // Where the tensors of one device stand in the caller's order.
  const std::vector<u32>& origins(std::size_t part) const { return parts_.at(part).origins; }

  std::optional<std::pair<u32, u32>> overlap(bool with_inputs) const;

  // Writes one device's norm, or norms, of the inputs into a float32 or float64 tensor.
  void norm(std::size_t part, double order, bool per_tensor, py::handle out);

  // A float or a one-element tensor, in a form that `device` can read.
  Number number(py::handle value, Device device);

 protected:
  // `expected` is a guess at the number of tensors.
  explicit Call(int threads, std::size_t expected = 0) : threads_(threads), expected_(expected) {
    held_.reserve(expected);
  }

  Worklist& work_on(Device device, Route route = Route::kResident);
  void hold(py::handle object) { held_.push_back(py::reinterpret_borrow<py::object>(object)); }

  // Calls `run` on each part with the GIL released, the CPU's last so that GPUs work beside it.
  template <class Run>
  void run_parts(Run run) {
    const py::gil_scoped_release release;
    for (const bool on_cpu : {false, true}) {
      for (std::size_t part = 0; part < parts_.size(); ++part) {
        if (parts_[part].device.is_cpu() == on_cpu) run(part);
      }
    }
  }

  std::deque<Worklist> parts_;
  int threads_;

 private:
  std::size_t expected_;
  std::vector<py::object> held_;
};

}  // namespace fo
