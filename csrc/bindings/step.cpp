#include "bindings/step.h"

#include "bindings/peek.h"
#include "engine/phases.h"

namespace fo {

Step::Step(const Schema& schema, const py::list& groups, const py::dict& defaults, py::handle state,
           py::handle resolve, int threads)
    : Call(threads) {
  Walk walk(schema, groups, defaults, state);
  for (const auto* batch = &walk.next(); !batch->empty(); batch = &walk.next()) {
    for (const auto& [group, index, tensors, entry] : *batch) {
      if (tensors.grad.is_none()) continue;
      if (!try_add(*group, tensors)) add_resolved(*group, index, resolve);
      params_.append(tensors.param);
    }
  }
}

void Step::add_resolved(Group& group, std::size_t index, py::handle resolve) {
  const py::handle keys = group.options.form().buffers;
  const py::tuple resolved = resolve(group.index, index, keys);
  StepTensors tensors{resolved[0], resolved[1], resolved[2], {}};
  for (std::size_t k = 0; k < py::len(keys); ++k) tensors.buffers[k] = resolved[3 + k];
  if (!try_add(group, tensors)) {
    throw py::type_error("the kernels cannot take parameter " + std::to_string(index) +
                         " of group " + std::to_string(group.index));
  }
}

bool Step::try_add(Group& group, const StepTensors& tensors) {
  if (!tensors.step || is_negated(tensors.param) || is_negated(tensors.grad)) return false;
  View param, grad, step;
  if (!try_view(tensors.param, param) || !is_dense(param)) return false;
  if (!try_view(tensors.grad, grad) || !is_laid_out_like(grad, param)) return false;
  if (grad.dtype == DType::kFloat64 && param.dtype != DType::kFloat64) return false;
  if (!try_view(tensors.step, step) || step.size != 1 || step.dtype != DType::kFloat32 ||
      step.device != param.device) {
    return false;
  }

  const Formats formats{grad.dtype, param.dtype};
  const Form& form = group.options.form();
  const Py_ssize_t buffers = PyTuple_GET_SIZE(form.buffers.ptr());
  Operands operands{{grad.data, param.data}, param.size, 0, 0, static_cast<float*>(step.data)};
  for (Py_ssize_t k = 0; k < buffers; ++k) {
    View buffer;
    if (!tensors.buffers[k] || !try_view(tensors.buffers[k], buffer) ||
        buffer.dtype != formats.state() || !is_laid_out_like(buffer, param)) {
      return false;
    }
    operands.arrays[kFirstState + k] = buffer.data;
  }

  if (!group.work || group.work->device != param.device) {
    group.work = &work_on(param.device);
    group.options_index = group.work->add_options(group.options.for_device(param.device, *this));
  }
  operands.options = group.options_index;
  group.work->add(form.rule, formats, operands, static_cast<u32>(params_.size()));
  for (const py::object* tensor : {&tensors.param, &tensors.grad, &tensors.step}) hold(*tensor);
  for (Py_ssize_t k = 0; k < buffers; ++k) hold(tensors.buffers[k]);
  return true;
}

void Step::apply(py::handle norm, py::handle loss_scale, py::handle overflow, double max_norm,
                 bool skip_nonfinite, py::handle norm_out, py::handle skipped_out,
                 const py::list& ratios) {
  std::vector<Updater> updaters;
  for (Worklist& work : parts_) {
    const Device device = work.device;
    Guard guard{number(norm, device),
                number(loss_scale, device),
                number(overflow, device),
                max_norm,
                skip_nonfinite,
                nullptr,
                nullptr};
    if (updaters.empty()) {
      guard.skipped_out = static_cast<bool*>(result_memory(skipped_out, device, sizeof(bool)));
      if (!norm_out.is_none()) {
        guard.norm_out = static_cast<float*>(result_memory(norm_out, device, sizeof(float)));
      }
    }
    void* ratios_out = nullptr;
    if (!ratios.empty()) {
      ratios_out =
          result_memory(ratios[updaters.size()], device, work.origins.size() * sizeof(float));
    }
    updaters.emplace_back(work, guard, static_cast<float*>(ratios_out));
  }
  run_parts([&](std::size_t part) { updaters[part].run(); });
}

}  // namespace fo
