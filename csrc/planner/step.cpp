#include "planner/step.h"

#include <pybind11/stl.h>

#include "cpu/backend.h"
#include "engine/pipeline.h"
#include "gpu/backend.h"
#include "torch/libraries.h"
#include "torch/python_queue.h"
#include "vendor/platform.h"

namespace fo {

bool Step::calls_back() const {
  return std::any_of(worklists_.begin(), worklists_.end(), [](const Worklist& work) {
    return (work.device.is_cpu() || vendor::kPlatform.is_portable) && !work.matrices.empty();
  });
}

std::vector<u32> Step::delegate(const std::unordered_map<u32, Delegated>& delegations) {
  std::vector<u32> refused;
  for (Worklist& work : worklists_) {
    for (const auto& [program, batch] : work.entries) {
      for (const Operands& tensor : batch.tensors) {
        const auto found = delegations.find(work.origins[tensor.tensor_index]);
        if (found == delegations.end()) continue;
        const auto& [wave, direction, share] = found->second;
        if (program->looks_at_matrices()) {
          Matrices& matrices = work.matrices[tensor.tensor_index];
          if (share) matrices.set_share(*share);
          if (!matrices.can_be_taken_apart()) refused.push_back(found->first);
        } else if (tensor.size == 0) {
          continue;
        }
        hold(direction);
        const i64 bytes = tensor.size * size_of(DType::kBFloat16);
        work.delegations[tensor.tensor_index] = {
            wave, bytes ? result_memory(direction, work.device, bytes) : nullptr};
      }
    }
  }
  return refused;
}

template <class T>
T* Step::output(py::handle tensor, Device device, i64 count) {
  if (tensor.is_none()) return nullptr;
  hold(tensor);
  return static_cast<T*>(result_memory(tensor, device, count * sizeof(T)));
}

void Step::start(const StepInputs& inputs) {
  for (Worklist& work : worklists_) add_executor(work, inputs);
  if (inputs.judged) judge(inputs);
  const bool has_verdict = inputs.judged && !inputs.judged->verdict.is_none();
  std::vector<GradientScaling> scalings;
  for (const Worklist& work : worklists_) {
    const Device device = device_of_state(work.device, work.route);
    GradientScaling& scaling = scalings.emplace_back(
        scaling_on(device, inputs, has_verdict ? inputs.judged->verdict : inputs.overflow));
    if (scalings.size() > 1) continue;
    scaling.norm_out = output<float>(inputs.grad_norm, device);
    scaling.skipped_out = output<bool>(inputs.skipped, device);
  }
  has_started_ = !worklists_.empty();
  for_each_worklist([&](std::size_t at) {
    executors_[at].prepare(scalings[at]);
    const bool is_left = inputs.leaves_blocks && worklists_[at].block;
    if (worklists_[at].route == Route::kResident && !is_left) executors_[at].update({});
  });
}

GradientScaling Step::scaling_on(Device device, const StepInputs& inputs, py::handle overflow) {
  return {number(inputs.norm, device),
          number(inputs.loss_scale, device),
          number(overflow, device),
          inputs.max_norm,
          inputs.skip_nonfinite,
          nullptr,
          nullptr};
}

void Step::judge(const StepInputs& inputs) {
  const auto& [gpu, skipped_steps, history, deviations, norm, loss_scale, verdict] = *inputs.judged;
  const Device device{gpu};
  backend_on(device)->judge(
      {scaling_on(device, inputs, inputs.overflow), output<i64>(skipped_steps, device, 2),
       output<float>(history, device, kNormsRemembered), deviations, number(norm, device),
       number(loss_scale, device), output<float>(verdict, device)});
}

void Step::add_executor(Worklist& work, const StepInputs& inputs) {
  const std::size_t at = executors_.size();
  const Device device = device_of_state(work.device, work.route);
  sums_.append(py::none());
  const auto make_sums = [&](i64 count) {
    const py::object sums = empty_doubles(count, device);
    // A tensor that is taken as sections leaves its own statistics unwritten.
    if (inputs.takes_statistics && !work.matrices.empty()) sums.attr("zero_")();
    sums_[at] = sums;
    return output<double>(sums, device, count);
  };
  executors_.emplace_back(work, windows_for(work, inputs.staging),
                          work.matrices.empty() ? nullptr : multiplier_for(work.device),
                          Executor::Wishes{exchanges_sums_, inputs.takes_statistics, make_sums});
}

std::unique_ptr<Windows> Step::windows_for(const Worklist& work, py::handle staging) {
  if (work.route == Route::kResident) return std::make_unique<OneWindow>(*work.backend);
  const Device device = work.device;
  const auto make_queue = [this, device, staging](Route route) {
    const py::object given = staging.attr("queue")(device.gpu, route);
    return given.is_none() ? gpu::make_transfer_queue(device.gpu, current_stream(device.gpu), route)
                           : make_python_queue(given, cpu::make_backend(threads_));
  };
  const auto allocate_ring = [this, device, staging, route = work.route](i64 travelling) {
    const py::object ring = staging.attr("ring")(device.gpu, route, travelling);
    hold(ring);
    const Device side = route == Route::kHostStateGpuUpdate ? device : Device{};
    const i64 bytes = ring.attr("nbytes").cast<i64>();
    return Ring{static_cast<u8*>(result_memory(ring, side, bytes)), bytes};
  };
  return std::make_unique<Pipeline>(work, cpu::make_backend(threads_),
                                    Pipeline::Suppliers{make_queue, allocate_ring});
}

void Step::resume(int exchange, int wave, bool is_after) {
  const Turn turn{exchange + is_after, wave};
  for_each_worklist([&](std::size_t at) {
    if (worklists_[at].route == Route::kResident) executors_.at(at).update(turn);
  });
  const py::gil_scoped_release release;
  update_offloaded(turn);
}

void Step::update_offloaded(Turn turn) {
  // The GPU's route only queues an element-wise update, which then goes on beside the CPU's.
  for (const Route route : {Route::kHostStateGpuUpdate, Route::kHostStateCpuUpdate}) {
    for (std::size_t at = 0; at < executors_.size(); ++at) {
      if (worklists_[at].route == route) executors_[at].update(turn);
    }
  }
}

void Step::wait() {
  for (Executor& executor : executors_) executor.wait();
}

std::unordered_map<u64, Step::Places> Step::places(int exchange, int wave) const {
  std::unordered_map<u64, Places> places;
  for (std::size_t at = 0; at < worklists_.size(); ++at) {
    const Worklist& work = worklists_[at];
    const auto add = [&](const Program& program, const Batch& batch) {
      const std::vector<std::pair<Space, Slot>> sums = program.sums_before(exchange);
      for (const Operands& tensor : batch.tensors) {
        auto& [worklist, slots] =
            places[bit_cast<u64>(params()[work.origin_of(tensor.tensor_index)].ptr())];
        worklist = at;
        slots.resize(sums.size());
        for (std::size_t j = 0; j < sums.size(); ++j) {
          const auto [first, count] = work.range_of(sums[j].second, tensor);
          if (slots[j].empty() || slots[j].back().first + slots[j].back().second != first) {
            slots[j].emplace_back(first, 0);
          }
          slots[j].back().second += count;
        }
      }
    };
    for (const auto& [program, batch] : work.entries) {
      if (wave < 0 && !program->iterates) add(*program, batch);
    }
    for (const Wave& each : executors_[at].waves()) {
      if (wave >= 0 && each.number == wave) add(*each.program, each.batch);
    }
  }
  return places;
}

py::list Step::tensor_sums(int first, int count) const {
  py::list results;
  for (std::size_t at = 0; at < executors_.size(); ++at) {
    const Worklist& work = worklists_[at];
    const bool has_all = worklists_.size() == 1 && work.section_origins.empty();
    py::list columns = has_all ? params() : py::list();
    for (const auto* origins : {&work.origins, &work.section_origins}) {
      for (std::size_t next = 0; !has_all && next < origins->size(); ++next) {
        columns.append(params()[(*origins)[next]]);
      }
    }
    const i64 row = first < 0 ? executors_[at].tensor_slots() + first : first,
              length = work.records();
    const py::object rows = sums_[at].attr("as_strided")(py::make_tuple(count, length),
                                                         py::make_tuple(length, 1), row * length);
    results.append(py::make_tuple(columns, work.frames.empty() ? rows : rows.attr("clone")()));
  }
  return results;
}

}  // namespace fo
