// One op over a list of tensors.
#pragma once

#include "planner/call.h"

namespace fo {

class ListOp : public Call {
 public:
  // `outputs` is as long as `inputs`, and may be the same list. For a pair that the kernels cannot
  // take as it stands, calls resolve(index), which raises or returns one that they can.
  ListOp(const py::list& inputs, const py::list& outputs, py::handle resolve, int threads);

  // `flags` has a bool tensor for each device, or is empty if the scaling is in place.
  void scale(py::handle factor, const py::list& flags);

  // Adds noise to the outputs, in place. `seeds` has one for each device.
  void add_noise(py::handle deviation, const std::vector<u64>& seeds);

 private:
  bool try_add(py::handle input, py::handle output, u32 index);

  Worklist* latest_ = nullptr;
};

}  // namespace fo
