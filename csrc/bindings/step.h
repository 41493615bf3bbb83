// One optimizer step: a validated plan, made afresh from the groups and the state, then run.
#pragma once

#include "bindings/call.h"
#include "bindings/walk.h"

namespace fo {

class Step : public Call {
 public:
  // Writes nothing. For a parameter that the kernels cannot take as it stands, calls
  // resolve(group index, parameter index, buffer keys), which raises or returns tensors that they
  // can take: (parameter, gradient, step, *buffers).
  Step(const Schema& schema, const py::list& groups, const py::dict& defaults, py::handle state,
       py::handle resolve, int threads);

  // Those that have gradients, in the groups' order.
  const py::list& params() const { return params_; }

  // The first five arguments are those of Guard. Its two results go to the first device; `ratios`
  // has a tensor for each device if the rule measures.
  void apply(py::handle norm, py::handle loss_scale, py::handle overflow, double max_norm,
             bool skip_nonfinite, py::handle norm_out, py::handle skipped_out,
             const py::list& ratios);

 private:
  bool try_add(Group& group, const StepTensors& tensors);
  void add_resolved(Group& group, std::size_t index, py::handle resolve);

  py::list params_;
};

}  // namespace fo
