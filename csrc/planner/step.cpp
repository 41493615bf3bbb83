#include "planner/step.h"

#include "cpu/backend.h"
#include "cpu/transfer_queue.h"
#include "engine/pipeline.h"
#include "gpu/backend.h"
#include "torch/libraries.h"
#include "vendor/platform.h"

namespace fo {

bool Step::calls_back() const {
  return std::any_of(parts_.begin(), parts_.end(), [](const Worklist& work) {
    return (work.device.is_cpu() || vendor::kPlatform.is_portable) && !work.matrices.empty();
  });
}

void Step::delegate(const std::unordered_map<u32, std::pair<int, py::object>>& delegations) {
  for (Worklist& work : parts_) {
    for (const auto& [program, batch] : work.entries) {
      for (const Operands& tensor : batch.tensors) {
        const auto found = delegations.find(work.origins[tensor.tensor_index]);
        if (found == delegations.end() || tensor.size == 0) continue;
        const auto& [turn, scratch] = found->second;
        hold(scratch);
        work.delegations[tensor.tensor_index] = {
            turn, result_memory(scratch, work.device, tensor.size * size_of(DType::kBFloat16))};
      }
    }
  }
}

void Step::make_executors(const ScalingInputs& scaling, const StepOutputs& outputs,
                          py::handle make_ring) {
  for (Worklist& work : parts_) {
    const std::size_t part = executors_.size();
    const Device device = device_of_state(work.device, work.route);
    const auto memory = [&](py::handle tensor, std::size_t bytes) {
      hold(tensor);
      return result_memory(tensor, device, bytes);
    };
    const auto rows = [&](const py::list& tensors, std::size_t bytes_each) {
      return tensors.empty() ? nullptr : memory(tensors[part], work.origins.size() * bytes_each);
    };
    StepArgs args{};
    args.scaling = {number(scaling.norm, device),
                    number(scaling.loss_scale, device),
                    number(scaling.overflow, device),
                    scaling.max_norm,
                    scaling.skip_nonfinite,
                    nullptr,
                    nullptr};
    if (part == 0)
      args.scaling.skipped_out = static_cast<bool*>(memory(outputs.skipped, sizeof(bool)));
    if (part == 0 && !outputs.grad_norm.is_none()) {
      args.scaling.norm_out = static_cast<float*>(memory(outputs.grad_norm, sizeof(float)));
    }
    args.ratios = static_cast<float*>(rows(outputs.ratios, sizeof(float)));
    args.sums = static_cast<double*>(rows(outputs.sums, kMaxSums * sizeof(double)));
    if (!outputs.side_sums.empty()) {
      args.sides.sums = static_cast<double*>(
          memory(outputs.side_sums[part], (work.side_sums + 1) * sizeof(double)));
    }
    executors_.emplace_back(work, windows_for(work, make_ring), args,
                            work.matrices.empty() ? nullptr : multiplier_for(work.device));
  }
  has_started_ = true;
}

void Step::prepare(const ScalingInputs& scaling, const StepOutputs& outputs, py::handle make_ring) {
  make_executors(scaling, outputs, make_ring);
  run_parts([&](std::size_t part) { executors_[part].prepare(); });
}

void Step::prepare_and_update_resident(const ScalingInputs& scaling, const StepOutputs& outputs,
                                       py::handle make_ring) {
  make_executors(scaling, outputs, make_ring);
  run_parts([&](std::size_t part) {
    executors_[part].prepare();
    if (parts_[part].route == Route::kResident) executors_[part].update(0);
  });
}

std::unique_ptr<Windows> Step::windows_for(const Worklist& work, py::handle make_ring) {
  if (work.route == Route::kResident) return std::make_unique<OneWindow>(*work.backend);
  const Device device = work.device;
  const auto make_queue = [this, device](Route route) {
    return device.is_cpu()
               ? cpu::make_transfer_queue(route, threads_)
               : gpu::make_transfer_queue(device.gpu, current_stream(device.gpu), route);
  };
  const auto allocate_ring = [this, device, make_ring, route = work.route](i64 travelling) {
    const py::object ring = make_ring(device.gpu, route, travelling);
    hold(ring);
    const Device side = route == Route::kHostStateGpuUpdate ? device : Device{};
    const i64 bytes = ring.attr("nbytes").cast<i64>();
    return Ring{static_cast<u8*>(result_memory(ring, side, bytes)), bytes};
  };
  return std::make_unique<Pipeline>(work, cpu::make_backend(threads_),
                                    Pipeline::Suppliers{make_queue, allocate_ring});
}

void Step::update_resident(int turn) {
  run_parts([&](std::size_t part) {
    if (parts_[part].route == Route::kResident) executors_.at(part).update(turn);
  });
}

void Step::update_offloaded(int turn) {
  // The GPU's route only queues an element-wise update, which then goes on beside the CPU's.
  for (const Route route : {Route::kHostStateGpuUpdate, Route::kHostStateCpuUpdate}) {
    for (std::size_t part = 0; part < executors_.size(); ++part) {
      if (parts_[part].route == route) executors_[part].update(turn);
    }
  }
}

void Step::wait() {
  for (Executor& executor : executors_) executor.wait();
}

}  // namespace fo
