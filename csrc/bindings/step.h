// One optimizer step: a validated plan, made afresh from the groups and the state, then run.
#pragma once

#include "bindings/call.h"
#include "bindings/homes.h"
#include "bindings/walk.h"
#include "engine/pipeline.h"

namespace fo {

class Step : public Call {
 public:
  // Writes nothing. For a parameter that the kernels cannot take as it stands, calls
  // resolve(group index, parameter index, buffer names), which raises or returns what they can
  // take: (parameter, gradient, state entry, whether those stand for complex tensors, route).
  Step(const Schema& schema, const py::list& groups, const py::dict& defaults, py::handle state,
       bool master_by_default, const Homes* homes, py::handle resolve, int threads);

  // Those that have gradients, in the groups' order.
  const py::list& params() const { return params_; }

  // One for each of devices().
  std::vector<Route> routes() const;

  // Whether Python will be called in the midst of apply(), for Muon's products on the CPU.
  bool calls_back() const;

  // Updates what is resident, and makes the rest ready for offload().
  //
  // The first five arguments are those of Guard. Its two results go where the first part's state
  // is; `ratios` has a tensor for each part if the rule measures. make_ring(gpu, route, bytes that
  // would travel) returns a tensor of bytes, on the side that computes.
  void apply(py::handle norm, py::handle loss_scale, py::handle overflow, double max_norm,
             bool skip_nonfinite, py::handle norm_out, py::handle skipped_out,
             const py::list& ratios, py::handle make_ring);

  // Whether anything may have been written.
  bool has_started() const { return has_started_; }

  // These two need no GIL, and may be called on any thread.
  void offload();
  void wait();

 private:
  bool try_add(Group& group, py::handle param, py::handle grad, const StateTensors& state,
               Precision precision, std::optional<Route> route);
  void add_resolved(const Parameter& parameter, py::handle resolve);
  void compile(const Schema& schema);
  Ring ring_for(const Worklist& work, py::handle make_ring);

  const Homes* homes_;  // null if all state is resident; read only by the constructor
  py::list params_;
  bool has_started_ = false;
  std::vector<std::optional<Pipeline>> pipelines_;  // by part
};

}  // namespace fo
