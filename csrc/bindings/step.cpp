#include "bindings/step.h"

#include "bindings/peek.h"
#include "engine/phases.h"

namespace fo {

Step::Step(const Schema& schema, const py::list& groups, const py::dict& defaults, py::handle state,
           bool master_by_default, py::handle resolve, int threads)
    : Call(threads) {
  Walk walk(schema, groups, defaults, state, master_by_default);
  for (const auto* batch = &walk.next(); !batch->empty(); batch = &walk.next()) {
    for (const Parameter& next : *batch) {
      if (next.grad.is_none()) continue;
      Group& group = *next.group;
      if (!try_add(group, next.param, next.grad, next.state, group.precision)) {
        add_resolved(next, resolve);
      }
      params_.append(next.param);
    }
  }
}

void Step::add_resolved(const Parameter& parameter, py::handle resolve) {
  Group& group = *parameter.group;
  const Form& form = group.options.form();
  const auto [param, grad, entry, is_complex] =
      resolve(parameter.group_index, parameter.index, form.names)
          .cast<std::tuple<py::object, py::object, py::dict, bool>>();
  const Precision precision = is_complex ? Precision{} : group.precision;
  StateTensors state;
  state.read(entry, form.buffers, precision);
  if (!try_add(group, param, grad, state, precision)) {
    throw py::type_error("the kernels cannot take parameter " + std::to_string(parameter.index) +
                         " of group " + std::to_string(parameter.group_index));
  }
}

bool Step::try_add(Group& group, py::handle param, py::handle grad, const StateTensors& state,
                   Precision precision) {
  if (!state.step || is_negated(param) || is_negated(grad)) return false;
  View weights, gradient;
  if (!try_view_floats(param, weights) || !is_dense(weights)) return false;
  if (!try_view_floats(grad, gradient) || !is_laid_out_like(gradient, weights)) return false;
  if (gradient.dtype == DType::kFloat64 && weights.dtype != DType::kFloat64) return false;
  if (precision.stochastic && weights.dtype == DType::kFloat16) return false;

  const Formats formats = formats_for(weights, gradient.dtype, precision, state.buffer_count);
  Operands operands{{gradient.data, weights.data}, weights.size, 0, 0, nullptr, nullptr};
  if (!state.try_bind(weights, formats, operands)) return false;

  if (!group.work || group.work->device != weights.device) {
    group.work = &work_on(weights.device);
    group.options_index = group.work->add_options(group.options.for_device(weights.device, *this));
  }
  operands.options = group.options_index;
  group.work->add(group.options.form().rule, formats, operands, static_cast<u32>(params_.size()));
  hold(param);
  hold(grad);
  state.for_each([&](py::handle tensor) { hold(tensor); });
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
