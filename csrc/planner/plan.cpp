#include "planner/plan.h"

#include <pybind11/stl.h>

#include "engine/frames.h"
#include "planner/shards.h"
#include "torch/tensor_impl_probe.h"

namespace fo {
namespace {

u64 sum_of_state_addresses(const Operands& tensor, const Arrays& arrays) {
  u64 sum = 0;
  for (const Array& array : arrays) {
    if (array.is_state) sum += reinterpret_cast<u64>(tensor.arrays[array.position]);
  }
  return sum;
}

FO_INLINE Geometry geometry_of(py::handle param, const View& weights, const StateTensors& state,
                               Encoding wanted) {
  if (!is_coded(wanted)) return {weights.dtype, weights.size, BlockOrder::kNone};
  // Python gives FSDP1's parameters bfloat16 state, so one that has any other need not be asked.
  const bool has_bfloat16 = state.blocks == BlockOrder::kNone && !state.under_plain_keys;
  if (has_bfloat16 && is_under_fsdp1(param))
    return {weights.dtype, kUnknownSize, BlockOrder::kNone};
  return {weights.dtype, weights.size, block_order_of(weights)};
}

bool has_single_numbers(const View& view) {
  return view.ndim >= 2 && view.shape[view.ndim - 1] == 1 && view.shape[view.ndim - 2] == 1;
}

// No two matrices may share a block of coded state. Nor may they share the four random words that
// come together, if the tensor could be sent to an owner whole and so keep its own words.
Matrices::Needs needs_of(const Program& program, const Form& form, Formats formats) {
  const bool keeps_words = formats.is_random() && !program.looks_at_matrices();
  Matrices::Needs needs{formats.has_scales() ? kScaleBlock : keeps_words ? 4 : 1};
  for (std::size_t k = 0; k < form.buffers.size(); ++k) {
    needs.refuses_splits |= program.buffers >> k & 1 && form.buffers[k].space == Space::kColumns;
  }
  return needs;
}

// The shape of a whole parameter whose part on this rank is `weights`.
std::vector<std::int64_t> whole_shape(py::handle param, const View& weights) {
  static const py::handle name = intern("shape");
  auto shape = param.attr(name).cast<std::vector<std::int64_t>>();
  // A rank that is outside the mesh has an empty vector.
  shape.resize(weights.ndim);
  return shape;
}

}  // namespace

Plan::Plan(const PlanInputs& inputs)
    : Call(inputs.threads, count_params(inputs.groups), 6),
      locations_(inputs.locations),
      host_memory_of_(inputs.host_memory_of),
      unwrapped_(inputs.unwrapped) {
  const Shards shards(inputs.sharded_type);
  Walk walk(inputs);
  for (auto* batch = &walk.next(); !batch->empty(); batch = &walk.next()) {
    for (Parameter& next : *batch) {
      Origin origin{next.param, shards.is_sharded(next.param), next.group->precision, {}};
      has_shards_ |= origin.is_sharded;
      if (next.grad.is_none()) continue;
      if (const auto found = inputs.blocks.find(bit_cast<u64>(next.param.ptr()));
          found != inputs.blocks.end()) {
        origin.block = found->second;
      }
      if (origin.is_sharded && origin.precision.may_be_random()) {
        origin.shard = &inputs.geometries->of(next.param);
      }
      const auto try_add_shard = [&](Parameter shard) {
        return (!origin.shard || origin.shard->is_in_order) && shards.try_unwrap(shard) &&
               try_add(shard, origin);
      };
      if (!(origin.is_sharded ? try_add_shard(next) : try_add(next, origin))) {
        add_resolved(next, origin, inputs.resolve);
      }
      group_starts_.resize(next.group_index + 1, params_.size());
      params_.append(next.param);
    }
  }
  group_starts_.resize(inputs.groups.size() + 1, params_.size());
}

void Plan::add_resolved(const Parameter& parameter, Origin origin, py::handle resolve) {
  Group& group = *parameter.group;
  const Form& form = group.options.form();
  const auto [param, grad, entry, is_complex, route] =
      resolve(parameter.group_index, parameter.index)
          .cast<std::tuple<py::object, py::object, py::dict, bool, Route>>();
  if (is_complex)
    origin.precision = {false, false, Encoding::kPlain, origin.precision.averages,
                        origin.precision.warms_up};
  origin.route = route;
  Parameter resolved{&group, parameter.group_index, parameter.index, param, grad, entry, {}};
  resolved.state.read(entry, form.buffers, origin.precision);
  if (!try_add(resolved, origin)) {
    throw py::type_error("the kernels cannot take parameter " + std::to_string(parameter.index) +
                         " of group " + std::to_string(parameter.group_index));
  }
}

bool Plan::try_add(Parameter& parameter, const Origin& origin) {
  Group& group = *parameter.group;
  const py::handle param = parameter.param, grad = parameter.grad;
  StateTensors& state = parameter.state;
  if (!state.step || is_negated(param) || is_negated(grad)) return false;
  View weights, gradient;
  py::object inner;
  if (!try_view_floats(param, weights)) {
    if (!try_view_floats(inner = unwrapped_(param), weights) || is_negated(inner)) return false;
    hold(inner);
  }
  if (!is_dense(weights)) return false;
  py::object host_memory;
  if (!try_view_floats(grad, gradient)) {
    if (!try_view_floats(host_memory = host_memory_of_(grad), gradient)) return false;
    gradient.device = weights.device;
  }
  if (!is_laid_out_like(gradient, weights)) return false;
  if (gradient.dtype == DType::kFloat64 && weights.dtype != DType::kFloat64) return false;
  Geometry geometry = origin.shard
                          ? Geometry{weights.dtype, origin.shard->size, origin.shard->blocks}
                          : geometry_of(origin.param, weights, state, origin.precision.state);
  if (refusal_of(geometry, origin.precision)) return false;
  const Form& form = group.options.form();
  const GroupPrecision asked = group.options.precision();
  Axes axes = Axes::last_two(weights.ndim);
  int ndim = weights.ndim;
  if (asked.least_factored) {
    const auto whole =
        origin.is_sharded ? whole_shape(origin.param, weights) : std::vector<std::int64_t>{};
    const std::int64_t* shape = origin.is_sharded ? whole.data() : weights.shape;
    axes = asked.axes_of(shape, ndim);
    ndim = asked.dimensions_seen(shape, ndim);
  }
  const Program* program = form.for_numbers && !origin.is_sharded && has_single_numbers(weights)
                               ? form.for_numbers.get()
                               : form.program_for(ndim);
  if (!program || (origin.precision.averages && !state.average)) return false;
  if (origin.precision.warms_up && !state.average_count) return false;
  if (program->flattens && !can_flatten(weights)) return false;
  if (program->iterates && is_coded(origin.precision.state)) {
    const auto whole = whole_shape(origin.param, weights);
    if (asked.cuts_blocks(whole.data(), ndim)) geometry.blocks = BlockOrder::kNone;
  }
  if (program->flattens || program->iterates) axes = asked.axes_of(weights.shape, ndim);

  std::optional<StateLocations::Location> location =
      StateLocations::Location{weights.device, origin.route.value_or(Route::kResident)};
  if (locations_ && !origin.route && !(location = locations_->find(origin.param, weights.device))) {
    return false;
  }
  View model = weights;
  model.device = device_of_state(weights.device, location->route);
  if (host_memory && !model.device.is_cpu()) return false;
  const bool is_offloaded = location->route != Route::kResident;
  const bool is_on_host = host_memory && is_offloaded;

  Formats formats =
      formats_for(geometry, gradient.dtype, origin.precision, form.buffers, program->buffers);
  formats.is_scattered = origin.shard && formats.is_random() && origin.shard->map.is_scattered();
  const auto where = [](bool on_host) {
    return on_host ? Location::kHost : Location::kBesideWeights;
  };
  const Arrays& arrays =
      arrays_for({program, formats, where(is_offloaded), where(is_on_host)}, form);
  Operands operands{weights.size, 0, 0, {gradient.data, weights.data}};
  if (!state.try_bind(model, axes, formats, geometry.blocks, arrays, operands)) return false;
  if (location->addresses && location->addresses != sum_of_state_addresses(operands, arrays)) {
    return false;
  }

  if (!group.work ||
      !group.work->is_for(weights.device, location->route, is_on_host, origin.block)) {
    group.work = &work_on(weights.device, location->route, is_on_host, origin.block);
    group.options_index = group.work->add_options(group.options.for_device(model.device, *this));
  }
  Operands& added =
      group.work->add(program, formats, static_cast<u32>(params_.size()), operands, &arrays);
  added.options = group.options_index;
  add_shape(group, origin, weights, axes, *program, formats, added);
  if (!param.is(origin.param)) hold(param);  // params_ holds the others
  const py::handle memory = host_memory ? host_memory : grad;
  origin.block ? of_blocks_[group.work].append(memory) : hold(memory);
  if (is_on_host) host_gradients_[group.work].append(grad);
  state.for_each([&](py::object& tensor) { hold(std::move(tensor)); });
  return true;
}

FO_INLINE const Arrays& Plan::arrays_for(const Kind& wanted, const Form& form) {
  for (const auto& [kind, arrays] : described_) {
    if (kind == wanted) return arrays;
  }
  const auto [program, formats, of_state, of_gradient] = wanted;
  Arrays arrays = arrays_of(formats, form.buffers, program->buffers, of_state, of_gradient);
  for (Array& array : arrays) {
    const bool is_of_numbers = program == form.for_numbers.get();
    if (is_of_numbers && array.extent == Extent::kSide) array.extent = Extent::kEachElement;
  }
  return described_.emplace_back(wanted, std::move(arrays)).second;
}

FO_INLINE void Plan::add_shape(const Group& group, const Origin& origin, const View& weights,
                               Axes axes, const Program& program, Formats formats,
                               Operands& tensor) {
  Worklist& work = *group.work;
  if (program.needs_frames && !program.iterates) {
    tensor.frame = &work.frames.emplace_back(frame_of(weights, axes));
    if (origin.is_sharded) {
      const auto whole = lengths_of(whole_shape(origin.param, weights).data(), weights.ndim, axes);
      std::copy(whole.begin(), whole.end(), tensor.frame->whole_lengths);
    }
  }
  if (origin.shard && formats.is_random() && (origin.shard->map.first || formats.is_scattered)) {
    work.shards.push_back({origin.shard->map, tensor.tensor_index});
  }
  if (program.iterates) {
    work.matrices.resize(tensor.tensor_index);
    work.matrices.emplace_back(weights, group.options.matrix_options(),
                               needs_of(program, group.options.form(), formats));
    if (!work.matrices.back().can_be_taken_apart()) inseparable_.push_back(params_.size());
  }
}

std::vector<py::list> Plan::host_gradients() const {
  std::vector<py::list> gradients;
  for (const Worklist& work : worklists_) {
    gradients.push_back(work.has_host_gradients ? host_gradients_.at(&work) : py::list());
  }
  return gradients;
}

std::vector<std::optional<int>> Plan::blocks() const {
  std::vector<std::optional<int>> blocks;
  for (const Worklist& work : worklists_) blocks.push_back(work.block);
  return blocks;
}

std::vector<Route> Plan::routes() const {
  std::vector<Route> routes;
  for (const Worklist& work : worklists_) routes.push_back(work.route);
  return routes;
}

}  // namespace fo
