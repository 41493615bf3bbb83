// Each rule's options, and the arrays of its state.
#include <pybind11/stl.h>

#include "bindings/definitions.h"
#include "engine/restarts.h"
#include "planner/group_options.h"

namespace fo {
namespace {

// A dict from each buffer's name to its arrays, and a list of the other arrays.
py::tuple describe_state(const GroupPrecision& group, const std::string& dtype, i64 size,
                         BlockOrder blocks, const std::string& what,
                         const std::vector<std::string>& buffers) {
  const DType own = dtype == "bfloat16"  ? DType::kBFloat16
                    : dtype == "float16" ? DType::kFloat16
                    : dtype == "float64" ? DType::kFloat64
                                         : DType::kFloat32;
  const Geometry geometry{own, size, blocks};
  if (const std::optional<Refusal> refusal = refusal_of(geometry, group.precision)) {
    PyErr_Format(refusal->type, "%s %s", what.c_str(), refusal->reason);
    throw py::error_already_set();
  }
  const Formats formats = formats_for(geometry, own, group.precision, buffers.size());
  py::dict of_buffers;
  for (const std::string& name : buffers) {
    of_buffers[py::str(name)] = arrays_of(BufferKeys(name), formats.state, blocks);
  }
  return py::make_tuple(of_buffers, arrays_of(formats));
}

void define_state(py::module_& module) {
  using Extent = StateArray::Extent;
  py::enum_<Extent>(module, "Extent", py::module_local())
      .value("ONE", Extent::kOne)
      .value("EACH_ELEMENT", Extent::kEachElement)
      .value("EACH_BLOCK", Extent::kEachBlock);
  py::enum_<BlockOrder>(module, "BlockOrder", py::module_local())
      .value("ROW_MAJOR", BlockOrder::kRowMajor)
      .value("CHANNELS_LAST", BlockOrder::kChannelsLast)
      .value("NONE", BlockOrder::kNone);
  py::class_<StateArray>(module, "StateArray", py::module_local())
      .def_readonly("key", &StateArray::key)
      .def_readonly("extent", &StateArray::extent)
      .def_readonly("dtype", &StateArray::dtype)
      .def_readonly("blocks", &StateArray::blocks);
  py::class_<GroupPrecision>(module, "GroupPrecision", py::module_local())
      .def_readonly("buffers", &GroupPrecision::buffers)
      .def_readonly("is_rounding_chosen", &GroupPrecision::is_rounding_chosen)
      .def_property_readonly("has_master",
                             [](const GroupPrecision& g) { return g.precision.master; })
      .def_property_readonly("may_be_random",
                             [](const GroupPrecision& g) { return g.precision.may_be_random(); })
      .def("describe_state", describe_state);
  module.def("encodings_of", [](const std::string& buffer) {
    std::vector<std::vector<StateArray>> all;
    for (const NamedEncoding& each : kEncodings) {
      for (int order = 0; order < (each.dtype == DType::kUInt8 ? kBlockOrders : 1); ++order) {
        all.push_back(arrays_of(BufferKeys(buffer), each.dtype, BlockOrder{order}));
      }
    }
    return all;
  });
  module.def("state_dtype_name", [](py::handle value) {
    const NamedEncoding* encoding = encoding_named(value);
    return encoding ? encoding->name : nullptr;
  });

  const auto besides_buffers = [](DType param) {
    return arrays_of({param, param, DType::kBFloat16, Rounding::kWithMaster});
  };
  module.attr("MASTERS") = py::dict(py::arg("bfloat16") = besides_buffers(DType::kBFloat16)[1],
                                    py::arg("float16") = besides_buffers(DType::kFloat16)[1]);
  module.attr("RANDOM_ID") = besides_buffers(DType::kFloat16)[2];
  module.attr("UNKNOWN_SIZE") = kUnknownSize;
  module.attr("SCALE_BLOCK") = kScaleBlock;
}

void define_matrix_options(py::module_& module) {
  py::enum_<MatrixOptions::Reading>(module, "Reading", py::module_local())
      .value("UNSAID", MatrixOptions::kUnsaid)
      .value("FLATTEN", MatrixOptions::kFlatten)
      .value("BATCH", MatrixOptions::kBatch);
  py::class_<MatrixOptions>(module, "MatrixOptions", py::module_local())
      .def_readonly("rounds", &MatrixOptions::rounds)
      .def_readonly("reading", &MatrixOptions::reading)
      .def_readonly("split_sizes", &MatrixOptions::split_sizes);
  module.def("stable_stretches", stable_stretches);  // for tests
}

}  // namespace

void define_schemas(py::module_& module) {
  define_state(module);
  define_matrix_options(module);
  py::class_<Schema>(module, "Schema", py::module_local())
      .def("check", [](const Schema& schema, const py::dict& group, const py::dict& defaults,
                       std::size_t index) { GroupOptions(schema, group, defaults, index, true); })
      .def(
          "precision_of",
          [](const Schema& schema, const py::dict& group, const py::dict& defaults,
             std::size_t index, bool master_by_default) {
            return GroupOptions(schema, group, defaults, index, false).precision(master_by_default);
          })
      .def("matrix_options",
           [](const Schema& schema, const py::dict& group, const py::dict& defaults,
              std::size_t index) -> std::optional<MatrixOptions> {
             const auto options =
                 GroupOptions(schema, group, defaults, index, false).matrix_options();
             return options ? std::optional(*options) : std::nullopt;
           })
      .def_property_readonly("iterates",
                             [](const Schema& s) { return s.plain.program->has(Stage::kIterate); })
      .def("for_group", &Schema::for_group, py::return_value_policy::reference)
      .def_property_readonly("required_buffers", [](const Schema& s) { return s.plain.names; })
      .def_property_readonly("buffers", [](const Schema& s) { return s.widest().names; })
      .def_property_readonly("signed_buffers",
                             [](const Schema& s) { return s.widest().signed_names; })
      .def_property_readonly("fallback", [](const Schema& s) { return s.fallback.get(); })
      .def_property_readonly("is_elementwise",
                             [](const Schema& s) { return s.plain.program->stages.size() == 1; })
      .def_property_readonly(
          "exchanges_sums", [](const Schema& s) { return s.plain.program->has(Stage::kExchange); });
  for (auto& [name, schema] : built_in_schemas()) module.attr(name) = std::move(schema);
}

}  // namespace fo
