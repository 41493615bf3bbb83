#include "planner/shards.h"

namespace fo {
namespace {

bool are_spread_alike(py::handle a, py::handle b) {
  static const py::handle spec = intern("_spec"), mesh = intern("mesh"),
                          placements = intern("placements");
  const py::object ours = a.attr(spec), theirs = b.attr(spec);
  return ours.is(theirs) || (ours.attr(placements).equal(theirs.attr(placements)) &&
                             ours.attr(mesh).equal(theirs.attr(mesh)));
}

}  // namespace

bool is_under_fsdp1(py::handle param) {
  static const py::handle view = intern("_fsdp_flattened"), flat = intern("_is_flat_param");
  return py::hasattr(param, view) || py::hasattr(param, flat);
}

bool Shards::try_unwrap(Parameter& parameter) const {
  if (!is_sharded(parameter.grad) || !are_spread_alike(parameter.param, parameter.grad)) {
    return false;
  }
  StateTensors& state = parameter.state;
  for (int k = 0; k < state.buffer_count; ++k) {
    const bool is_scalar = parameter.group->options.form().buffers[k].space == Space::kTensor;
    if (state.buffers[k] && !is_scalar && !try_unwrap(state.buffers[k])) return false;
    if (state.scales[k] && !try_unwrap(state.scales[k])) return false;
  }
  if (state.average && !try_unwrap(state.average)) return false;
  return (!state.master || try_unwrap(state.master)) && try_unwrap(parameter.param) &&
         try_unwrap(parameter.grad);
}

bool Shards::try_unwrap(py::object& tensor) const {
  static const py::handle local = intern("_local_tensor");
  if (!tensor || !is_sharded(tensor)) return false;
  tensor = tensor.attr(local);
  return true;
}

}  // namespace fo
