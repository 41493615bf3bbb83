#include "planner/plan.h"

#include "planner/shards.h"
#include "torch/tensor_impl_probe.h"

namespace fo {
namespace {

u64 sum_of_state_addresses(const Operands& tensor) {
  u64 sum = 0;
  for (int k = kMaster; k < kMaxArrays; ++k) sum += reinterpret_cast<u64>(tensor.arrays[k]);
  return sum;
}

}  // namespace

Plan::Plan(const PlanInputs& inputs)
    : Call(inputs.threads, count_params(inputs.groups)), locations_(inputs.locations) {
  const Shards shards(inputs.sharded_type);
  Walk walk(inputs);
  for (const auto* batch = &walk.next(); !batch->empty(); batch = &walk.next()) {
    for (const Parameter& next : *batch) {
      const Origin origin{next.param, shards.is_sharded(next.param), next.group->precision, {}};
      has_shards_ |= origin.is_sharded;
      if (next.grad.is_none()) continue;
      const auto try_add_shard = [&](Parameter shard) {
        return shards.try_unwrap(shard) && try_add(shard, origin);
      };
      if (!(origin.is_sharded ? try_add_shard(next) : try_add(next, origin))) {
        add_resolved(next, inputs.resolve);
      }
      params_.append(next.param);
    }
  }
}

void Plan::add_resolved(const Parameter& parameter, py::handle resolve) {
  Group& group = *parameter.group;
  const Form& form = group.options.form();
  const auto [param, grad, entry, is_complex, route] =
      resolve(parameter.group_index, parameter.index)
          .cast<std::tuple<py::object, py::object, py::dict, bool, Route>>();
  const Precision precision = is_complex ? Precision{} : group.precision;
  Parameter resolved{&group, parameter.group_index, parameter.index, param, grad, entry, {}};
  resolved.state.read(entry, form.buffers, precision);
  if (!try_add(resolved, {parameter.param, false, precision, route})) {
    throw py::type_error("the kernels cannot take parameter " + std::to_string(parameter.index) +
                         " of group " + std::to_string(parameter.group_index));
  }
}

bool Plan::try_add(const Parameter& parameter, const Origin& origin) {
  Group& group = *parameter.group;
  const py::handle param = parameter.param, grad = parameter.grad;
  const StateTensors& state = parameter.state;
  if (!state.step || is_negated(param) || is_negated(grad)) return false;
  View weights, gradient;
  if (!try_view_floats(param, weights) || !is_dense(weights)) return false;
  if (!try_view_floats(grad, gradient) || !is_laid_out_like(gradient, weights)) return false;
  if (gradient.dtype == DType::kFloat64 && weights.dtype != DType::kFloat64) return false;
  // A shard's own size and strides would matter only to 8-bit state, which DTensors are refused.
  const Geometry geometry{weights.dtype, weights.size, is_row_major(weights), origin.is_sharded};
  if (refusal_of(geometry, origin.precision)) return false;
  const Program* program = group.options.form().program.get();
  std::optional<Matrix> matrix;
  if (program->iteration) {
    if (weights.ndim != 2 || origin.is_sharded) return false;
    matrix = {weights.shape[0], weights.shape[1], !geometry.is_row_major};
  }

  std::optional<StateLocations::Location> location =
      StateLocations::Location{weights.device, origin.route.value_or(Route::kResident)};
  if (locations_ && !origin.route && !(location = locations_->find(origin.param, weights.device))) {
    return false;
  }
  View model = weights;
  model.device = device_of_state(weights.device, location->route);

  const Formats formats =
      formats_for(geometry, gradient.dtype, origin.precision, state.buffer_count);
  Operands operands{{gradient.data, weights.data}, weights.size, 0, 0, nullptr, nullptr};
  if (!state.try_bind(model, formats, operands)) return false;
  if (location->addresses && location->addresses != sum_of_state_addresses(operands)) return false;

  if (!group.work || group.work->device != weights.device || group.work->route != location->route) {
    group.work = &work_on(weights.device, location->route);
    group.options_index = group.work->add_options(group.options.for_device(model.device, *this));
  }
  Operands& added = group.work->add(program, formats, static_cast<u32>(params_.size()));
  operands.tensor_index = added.tensor_index;
  operands.options = group.options_index;
  added = operands;
  if (matrix) group.work->matrices.resize(group.work->origins.size(), *matrix);
  hold(param);
  hold(grad);
  state.for_each([&](py::handle tensor) { hold(tensor); });
  return true;
}

std::vector<Route> Plan::routes() const {
  std::vector<Route> routes;
  for (const Worklist& work : parts_) routes.push_back(work.route);
  return routes;
}

}  // namespace fo
