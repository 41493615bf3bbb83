#include "planner/plan.h"

#include "passes/catalog.h"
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

Plan::Plan(const Schema& schema, const py::list& groups, const py::dict& defaults, py::handle state,
           bool master_by_default, const StateLocations* locations, py::handle sharded_type,
           py::handle resolve, const py::frozenset& keys_to_adopt, const py::object& adopt,
           int threads)
    : Call(threads, count_params(groups)), locations_(locations) {
  const Shards shards(sharded_type);
  const auto try_add_shard = [&](const Parameter& whole) {
    Parameter shard = whole;
    return whole.group->options.form().rule != kRuleIndex<Muon> && shards.try_unwrap(shard) &&
           try_add(shard, whole.param, whole.group->precision, std::nullopt);
  };

  const KeysToAdopt to_adopt{keys_to_adopt, adopt};
  Walk walk(schema, groups, defaults, state, master_by_default, to_adopt);
  for (const auto* batch = &walk.next(); !batch->empty(); batch = &walk.next()) {
    for (const Parameter& next : *batch) {
      const bool is_sharded = shards.is_sharded(next.param);
      has_shards_ |= is_sharded;
      if (next.grad.is_none()) continue;
      const bool is_added = is_sharded
                                ? try_add_shard(next)
                                : try_add(next, next.param, next.group->precision, std::nullopt);
      if (!is_added) add_resolved(next, resolve);
      params_.append(next.param);
    }
  }
  for (Worklist& work : parts_) work.scalars_bytes = schema.scalars_bytes;
  if (schema.compile) compile(schema);
}

void Plan::compile(const Schema& schema) {
  for (Worklist& work : parts_) {
    for (auto& [rule, batch] : work.entries) {
      const py::object code =
          schema.compile(work.device.gpu, variant_of(batch.formats, StepVariants{}));
      hold(code);
      batch.compiled = code.cast<const Compiled*>();
    }
  }
}

void Plan::add_resolved(const Parameter& parameter, py::handle resolve) {
  Group& group = *parameter.group;
  const Form& form = group.options.form();
  const auto [param, grad, entry, is_complex, route] =
      resolve(parameter.group_index, parameter.index, form.names)
          .cast<std::tuple<py::object, py::object, py::dict, bool, Route>>();
  const Precision precision = is_complex ? Precision{} : group.precision;
  Parameter resolved{&group, parameter.group_index, parameter.index, param, grad, entry, {}};
  resolved.state.read(entry, form.buffers, precision);
  if (!try_add(resolved, parameter.param, precision, route)) {
    throw py::type_error("the kernels cannot take parameter " + std::to_string(parameter.index) +
                         " of group " + std::to_string(parameter.group_index));
  }
}

bool Plan::try_add(const Parameter& parameter, py::handle key, Precision precision,
                   std::optional<Route> route) {
  Group& group = *parameter.group;
  const py::handle param = parameter.param, grad = parameter.grad;
  const StateTensors& state = parameter.state;
  if (!state.step || is_negated(param) || is_negated(grad)) return false;
  View weights, gradient;
  if (!try_view_floats(param, weights) || !is_dense(weights)) return false;
  if (!try_view_floats(grad, gradient) || !is_laid_out_like(gradient, weights)) return false;
  if (gradient.dtype == DType::kFloat64 && weights.dtype != DType::kFloat64) return false;
  if (precision.stochastic && weights.dtype == DType::kFloat16) return false;
  const int rule = group.options.form().rule;
  std::optional<Matrix> matrix;
  if (rule == kRuleIndex<Muon>) {
    if (weights.ndim != 2) return false;
    matrix = {weights.shape[0], weights.shape[1], !is_row_major(weights)};
  }

  std::optional<StateLocations::Location> location =
      StateLocations::Location{weights.device, route.value_or(Route::kResident)};
  if (locations_ && !route && !(location = locations_->find(key, weights.device))) return false;
  View model = weights;
  model.device = device_of_state(weights.device, location->route);

  const Formats formats = formats_for(weights, gradient.dtype, precision, state.buffer_count);
  Operands operands{{gradient.data, weights.data}, weights.size, 0, 0, nullptr, nullptr};
  if (!state.try_bind(model, formats, operands)) return false;
  if (location->addresses && location->addresses != sum_of_state_addresses(operands)) return false;

  if (!group.work || group.work->device != weights.device || group.work->route != location->route) {
    group.work = &work_on(weights.device, location->route);
    group.options_index = group.work->add_options(group.options.for_device(model.device, *this));
  }
  Operands& added = group.work->add(rule, formats, static_cast<u32>(params_.size()));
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
