// fused_optim._C. Its Python signatures are in python/fused_optim/_C.pyi.
#include <pybind11/stl.h>

#include "backend/tiles.h"
#include "bindings/jit.h"
#include "cpu/dispatch.h"
#include "cpu/transfer_queue.h"
#include "cuda/backend.h"
#include "planner/list_op.h"
#include "planner/step.h"
#include "planner/transcode.h"
#include "torch/host_buffer.h"
#include "torch/libraries.h"
#include "torch/tensor_impl_probe.h"
#include "torch/tensor_impl_reader.h"

namespace fo {
namespace {

void define_schemas(py::module_& module) {
  py::class_<Schema>(module, "Schema", py::module_local())
      .def("check", [](const Schema& schema, const py::dict& group, const py::dict& defaults,
                       std::size_t index) { GroupOptions(schema, group, defaults, index, true); })
      .def("for_group", &Schema::for_group, py::return_value_policy::reference)
      .def("buffers_for",
           [](const Schema& schema, const py::dict& group, const py::dict& defaults) {
             return GroupOptions(schema, group, defaults, 0, false).form().names;
           })
      .def_property_readonly("required_buffers", [](const Schema& s) { return s.plain.names; })
      .def_property_readonly("buffers", [](const Schema& s) { return s.widest().names; })
      .def_property_readonly("signed_buffers",
                             [](const Schema& s) { return s.widest().signed_names; });
  module.def("state_dtype_name", state_dtype_name);
  module.attr("ADAM") = adam_schema();
  module.attr("SGD") = sgd_schema();
  module.attr("LAMB") = lamb_schema();
  module.attr("DEEPSPEED_LAMB") = deepspeed_lamb_schema();
  module.attr("LION") = lion_schema();
  module.attr("ADAGRAD") = adagrad_schema();
  module.attr("MUON") = muon_schema();
}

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
      .def("pin", &HostBuffer::pin, py::call_guard<py::gil_scoped_release>())
      .def_buffer(&HostBuffer::buffer);
  module.def("delay_host_copies", cpu::delay_copies);
  module.attr("RING_BUFFERS") = kRingBuffers;
  module.attr("GRANULE") = kGranule;
  module.def("plan_chunks", [](const std::vector<std::pair<i64, i64>>& tensors, i64 chunk_bytes) {
    std::vector<TransferSize> cargo;
    for (const auto& [size, granule_bytes] : tensors) cargo.push_back({size, granule_bytes});
    py::list chunks;
    for (const Chunk& chunk : plan_chunks(cargo, chunk_bytes)) {
      py::list pieces;
      for (const Piece& p : chunk)
        pieces.append(py::make_tuple(p.tensor, p.begin, p.size, p.offset));
      chunks.append(pieces);
    }
    return chunks;
  });
}

void define_calls(py::module_& module) {
  py::class_<Call>(module, "Call", py::module_local())
      .def("devices", &Call::devices)
      .def("count", &Call::count)
      .def("origins", &Call::origins)
      .def("overlap", &Call::overlap, py::arg("with_inputs"))
      .def("norm", &Call::norm);
  py::class_<Step, Call>(module, "Step", py::module_local())
      .def(py::init<const Schema&, const py::list&, const py::dict&, py::handle, bool,
                    const StateLocations*, py::handle, py::handle, const py::frozenset&,
                    const py::object&, int>())
      .def("params", &Step::params)
      .def("routes", &Step::routes)
      .def("calls_back", &Step::calls_back)
      .def("apply", &Step::apply)
      .def("resume", &Step::resume)
      .def("has_shards", &Step::has_shards)
      .def("has_started", &Step::has_started)
      .def("offload", &Step::offload, py::call_guard<py::gil_scoped_release>())
      .def("wait", &Step::wait, py::call_guard<py::gil_scoped_release>());
  py::class_<ListOp, Call>(module, "ListOp", py::module_local())
      .def(py::init<const py::list&, const py::list&, py::handle, int>())
      .def("scale", &ListOp::scale)
      .def("add_noise", &ListOp::add_noise);
  module.def("encode_state", encode_state);
  module.def("decode_state", decode_state);
  module.def("decode_weights", decode_weights);
}

void define_facts(py::module_& module) {
  module.attr("CUDA_VERSION") = FO_CUDA_VERSION;
  module.attr("CUDA_ARCHITECTURES") = FO_CUDA_ARCHITECTURES;
  module.attr("SCALE_BLOCK") = kScaleBlock;
  module.attr("MIN_QUANTIZED_SIZE") = kMinQuantizedSize;
  module.attr("READS_TENSOR_FIELDS") = is_field_reader_in_use();
  module.def("active_isa", [] { return cpu::active_isa().name; });
  module.def("built_isas", [] {
    py::dict supported;
    for (const cpu::Isa& isa : cpu::built_isas()) supported[py::str(isa.name)] = isa.supported;
    return supported;
  });
  module.def("plan_launches",
             [](const std::vector<i64>& sizes, i64 tile, std::size_t max_tensors, i64 max_tiles) {
               std::vector<Operands> tensors;
               for (const i64 size : sizes) tensors.push_back({{}, size, 0, 0, nullptr, nullptr});
               py::list launches;
               for (const Launch& launch : plan_launches(tensors, {tile, max_tensors, max_tiles})) {
                 launches.append(py::make_tuple(launch.first, launch.count, launch.tiles));
               }
               return launches;
             });
}

}  // namespace
}  // namespace fo

PYBIND11_MODULE(_C, module) {
  fo::connect_to_torch();
  fo::probe_torch();
  fo::check_field_reader();
  fo::cuda::set_allocator(fo::allocate_on_gpu);
  fo::cuda::set_locator(fo::locate_library);
  fo::define_schemas(module);
  fo::define_jit(module);
  fo::define_offload(module);
  fo::define_calls(module);
  fo::define_facts(module);
}
