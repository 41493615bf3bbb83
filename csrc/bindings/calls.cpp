// Steps, ops on lists of tensors, conversions, and what offload needs beside them.
#include <pybind11/stl.h>

#include "backend/chunks.h"
#include "bindings/definitions.h"
#include "gpu/backend.h"
#include "planner/list_op.h"
#include "planner/orthogonalization.h"
#include "planner/step.h"
#include "planner/transcode.h"
#include "torch/host_buffer.h"

namespace fo {
namespace {

using namespace py::literals;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void define_offload(py::module_& module) {
  py::enum_<Route>(module, "Route", py::module_local())
      .value("RESIDENT", Route::kResident)
      .value("HOST_STATE_CPU_UPDATE", Route::kHostStateCpuUpdate)
      .value("HOST_STATE_GPU_UPDATE", Route::kHostStateGpuUpdate);
  py::class_<StateLocations>(module, "StateLocations", py::module_local())
      .def(py::init<bool>())
      .def("set", &StateLocations::set);
  py::class_<HostBuffer>(module, "HostBuffer", py::module_local(), py::buffer_protocol())
      .def(py::init<std::size_t, int>())
      .def("pin", &HostBuffer::pin, WithoutGil())
      .def_buffer(&HostBuffer::buffer);
  module.attr("RING_BUFFERS") = kRingBuffers;
}

void define_shards(py::module_& module) {
  using Levels = std::array<std::pair<u64, u64>, IndexMap::kLevels>;
  py::class_<ShardGeometry>(module, "ShardGeometry", py::module_local())
      .def(py::init([](i64 size, BlockOrder blocks, bool is_in_order, u64 first, Levels levels) {
        ShardGeometry geometry{size, blocks, is_in_order, {first, {}}};
        for (int k = 0; k < IndexMap::kLevels; ++k) {
          geometry.map.levels[k] = {levels[k].first, levels[k].second};
        }
        return geometry;
      }));
  py::class_<ShardGeometries>(module, "ShardGeometries", py::module_local())
      .def(py::init<py::object>());
  module.attr("MAP_LEVELS") = IndexMap::kLevels;
}

void define_step(py::module_& module) {
  py::class_<PlanInputs>(module, "PlanInputs", py::module_local())
      .def(py::init<const Schema*, py::list, py::dict, py::object, py::object, py::object,
                    py::object, const StateLocations*, py::object, ShardGeometries*, py::object,
                    py::frozenset, py::object, int, std::unordered_map<u64, int>>(),
           "schema"_a, "groups"_a, "defaults"_a, "state"_a, "gradients"_a, "host_memory_of"_a,
           "unwrapped"_a, "locations"_a, "sharded_type"_a, "geometries"_a, "resolve"_a,
           "keys_to_adopt"_a, "adopt"_a, "threads"_a, "blocks"_a);
  py::class_<JudgeInputs>(module, "JudgeInputs", py::module_local())
      .def(py::init<int, py::object, py::object, double, py::object, py::object, py::object>(),
           "gpu"_a, "skipped_steps"_a, "history"_a, "deviations"_a, "norm"_a, "loss_scale"_a,
           "verdict"_a);
  module.attr("NORMS_REMEMBERED") = kNormsRemembered;
  module.attr("SPIKE") = kSpike;
  py::class_<StepInputs>(module, "StepInputs", py::module_local())
      .def(py::init<py::object, py::object, py::object, double, bool, bool, bool, py::object,
                    py::object, py::object, std::optional<JudgeInputs>>(),
           "norm"_a, "loss_scale"_a, "overflow"_a, "max_norm"_a, "skip_nonfinite"_a,
           "takes_statistics"_a, "leaves_blocks"_a, "grad_norm"_a, "skipped"_a, "staging"_a,
           "judged"_a);
  py::class_<Share>(module, "Share", py::module_local())
      .def(py::init<std::vector<i64>, i64, i64>());
  py::class_<Step, Call>(module, "Step", py::module_local())
      .def(py::init<const PlanInputs&>())
      .def("params", &Step::params)
      .def("group_starts", &Step::group_starts)
      .def("routes", &Step::routes)
      .def("blocks", &Step::blocks)
      .def("host_gradients", &Step::host_gradients)
      .def("has_shards", &Step::has_shards)
      .def("inseparable", &Step::inseparable)
      .def("delegate", &Step::delegate)
      .def("calls_back", &Step::calls_back)
      .def("has_started", &Step::has_started)
      .def("exchange_sums", &Step::exchange_sums)
      .def("start", &Step::start)
      .def("has_halves", &Step::has_halves)
      .def("update_block", &Step::update_block, WithoutGil())
      .def("update_weights", &Step::update_weights, WithoutGil())
      .def("update_state", &Step::update_state, WithoutGil())
      .def("release_gradients", &Step::release_gradients)
      .def("start_offloaded", &Step::start_offloaded, WithoutGil())
      .def("resume", &Step::resume, "exchange"_a, "wave"_a = -1, "is_after"_a = true)
      .def("wait", &Step::wait, WithoutGil())
      .def("sums", &Step::sums)
      .def("places", &Step::places)
      .def("tensor_sums", &Step::tensor_sums);
}

void define_iteration(py::module_& module) {
  py::class_<Orthogonalization, Call>(module, "Orthogonalization", py::module_local())
      .def(py::init<const Schema&, py::dict, int>(), py::keep_alive<1, 2>())
      .def("add", &Orthogonalization::add)
      .def("run", &Orthogonalization::run);
  using Use = vendor::SymmetricKernelUse;
  py::enum_<Use>(module, "SymmetricKernelUse", py::module_local())
      .value("NEVER", Use::kNever)
      .value("WHERE_IT_GAINS", Use::kWhereItGains)
      .value("ALWAYS", Use::kAlways);
  module.def("use_symmetric_kernel", vendor::use_symmetric_kernel);
}

}  // namespace

void define_calls(py::module_& module) {
  define_offload(module);
  py::class_<Call>(module, "Call", py::module_local())
      .def("devices", &Call::devices)
      .def("count", &Call::count)
      .def("origins", &Call::origins)
      .def("overlap", &Call::overlap, "with_inputs"_a)
      .def("norm", &Call::norm);
  define_shards(module);
  define_step(module);
  define_iteration(module);
  py::class_<ListOp, Call>(module, "ListOp", py::module_local())
      .def(py::init<const py::list&, const py::list&, py::handle, int>())
      .def("scale", &ListOp::scale)
      .def("add_noise", &ListOp::add_noise);
  module.def("encode_state", encode_state);
  module.def("decode_state", decode_state);
  module.def("encode_weights", encode_weights);
  module.def("decode_weights", decode_weights);
}

}  // namespace fo
