// One optimizer step: a validated plan, made afresh from the groups and the state, then run.
#pragma once

#include "bindings/call.h"
#include "bindings/walk.h"

namespace fo {

class Step : public Call {
 public:
  // Writes nothing. For a parameter that the kernels cannot take as it stands, calls
  // resolve(group index, parameter index, buffer names), which raises or returns what they can
  // take: (parameter, gradient, state entry, whether those stand for complex tensors).
  Step(const Schema& schema, const py::list& groups, const py::dict& defaults, py::handle state,
       bool master_by_default, py::handle resolve, int threads);

  // Those that have gradients, in the groups' order.
  const py::list& params() const { return params_; }

  // The first five arguments are those of Guard. Its two results go to the first device; `ratios`
  // has a tensor for each device if the rule measures.
  void apply(py::handle norm, py::handle loss_scale, py::handle overflow, double max_norm,
             bool skip_nonfinite, py::handle norm_out, py::handle skipped_out,
             const py::list& ratios);

 private:
  bool try_add(Group& group, py::handle param, py::handle grad, const StateTensors& state,
               Precision precision);
  void add_resolved(const Parameter& parameter, py::handle resolve);

  py::list params_;
};

}  // namespace fo
