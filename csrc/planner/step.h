// One optimizer step: running its plan.
#pragma once

#include "engine/phases.h"
#include "engine/pipeline.h"
#include "planner/plan.h"

namespace fo {

class Step : public Plan {
 public:
  using Plan::Plan;

  // Whether Python will be called in the midst of apply(), for Muon's products on the CPU.
  bool calls_back() const;

  // Updates what is resident, and makes the rest ready for offload().
  //
  // The first five arguments are those of GradientScaling. Its two results go where the first
  // part's state is. If the rule measures, `ratios` has a tensor for each part; `sums` may have
  // too, and then the weights wait for resume(). make_ring(gpu, route, bytes that would travel)
  // returns a tensor of bytes, on the side that computes.
  void apply(py::handle norm, py::handle loss_scale, py::handle overflow, double max_norm,
             bool skip_nonfinite, py::handle norm_out, py::handle skipped_out,
             const py::list& ratios, const py::list& sums, py::handle make_ring);
  void resume();

  // Whether anything may have been written.
  bool has_started() const { return has_started_; }

  // These two need no GIL, and may be called on any thread.
  void offload();
  void wait();

 private:
  Ring ring_for(const Worklist& work, py::handle make_ring);

  bool has_started_ = false;
  // Each part has one or the other.
  std::vector<std::optional<Updater>> updaters_;
  std::vector<std::optional<Pipeline>> pipelines_;
};

}  // namespace fo
