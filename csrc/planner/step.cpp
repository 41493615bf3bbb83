#include "planner/step.h"

#include "cpu/backend.h"
#include "cpu/transfer_queue.h"
#include "cuda/backend.h"
#include "torch/libraries.h"

namespace fo {

bool Step::calls_back() const {
  return std::any_of(parts_.begin(), parts_.end(), [](const Worklist& work) {
    return work.device.is_cpu() && !work.matrices.empty();
  });
}

void Step::apply(py::handle norm, py::handle loss_scale, py::handle overflow, double max_norm,
                 bool skip_nonfinite, py::handle norm_out, py::handle skipped_out,
                 const py::list& ratios, const py::list& sums, py::handle make_ring) {
  updaters_.resize(parts_.size());
  pipelines_.resize(parts_.size());
  for (std::size_t part = 0; part < parts_.size(); ++part) {
    Worklist& work = parts_[part];
    const Device device = device_of_state(work.device, work.route);
    GradientScaling scaling{number(norm, device),
                            number(loss_scale, device),
                            number(overflow, device),
                            max_norm,
                            skip_nonfinite,
                            nullptr,
                            nullptr};
    if (part == 0) {
      scaling.skipped_out = static_cast<bool*>(result_memory(skipped_out, device, sizeof(bool)));
      if (!norm_out.is_none()) {
        scaling.norm_out = static_cast<float*>(result_memory(norm_out, device, sizeof(float)));
      }
    }
    if (work.route != Route::kResident) {
      pipelines_[part].emplace(work, scaling, ring_for(work, make_ring),
                               cpu::make_backend(threads_));
      const int gpu = work.device.gpu;
      pipelines_[part]->connect(
          work.device.is_cpu() ? cpu::make_transfer_queue(work.route, threads_)
                               : cuda::make_transfer_queue(gpu, current_stream(gpu), work.route));
      continue;
    }
    const auto memory_of = [&](const py::list& tensors, std::size_t bytes_each) -> void* {
      if (tensors.empty()) return nullptr;
      return result_memory(tensors[part], device, work.origins.size() * bytes_each);
    };
    updaters_[part].emplace(work, scaling, static_cast<float*>(memory_of(ratios, sizeof(float))),
                            static_cast<double*>(memory_of(sums, 2 * sizeof(double))),
                            work.matrices.empty() ? nullptr : multiplier_for(device));
  }
  for (const py::handle result : {skipped_out, norm_out, py::handle(ratios), py::handle(sums)})
    hold(result);
  has_started_ = true;
  run_parts([&, waits = !sums.empty()](std::size_t part) {
    if (!updaters_[part]) return;
    updaters_[part]->measure();
    if (!waits) updaters_[part]->update();
  });
}

void Step::resume() {
  run_parts([&](std::size_t part) { updaters_.at(part).value().update(); });
}

Ring Step::ring_for(const Worklist& work, py::handle make_ring) {
  const py::object ring = make_ring(work.device.gpu, work.route, Pipeline::cargo_bytes(work));
  hold(ring);
  const Device side = work.route == Route::kHostStateGpuUpdate ? work.device : Device{};
  const i64 bytes = ring.attr("nbytes").cast<i64>();
  return {static_cast<u8*>(result_memory(ring, side, bytes)), bytes};
}

void Step::offload() {
  // The GPU's route only queues its work, which then goes on beside the CPU's.
  for (const Route route : {Route::kHostStateGpuUpdate, Route::kHostStateCpuUpdate}) {
    for (std::size_t part = 0; part < pipelines_.size(); ++part) {
      if (parts_[part].route == route) pipelines_[part]->run();
    }
  }
}

void Step::wait() {
  for (std::optional<Pipeline>& pipeline : pipelines_) {
    if (pipeline) pipeline->wait();
  }
}

}  // namespace fo
