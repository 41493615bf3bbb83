// Each rule's options, and the arrays of its state.
#include <pybind11/stl.h>

#include "bindings/definitions.h"
#include "engine/restarts.h"
#include "planner/group_options.h"
#include "rules/lamb.h"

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
  std::vector<Buffer> wanted;
  for (const std::string& name : buffers) {
    const auto& known = group.form->buffers;
    const auto found = std::find_if(known.begin(), known.end(), [&](const Buffer& buffer) {
      return buffer.plain.equal(py::str(name));
    });
    wanted.push_back(found == known.end() ? Buffer(name) : *found);
  }
  const Formats formats = formats_for(geometry, own, group.precision, wanted, ~0u);
  py::dict of_buffers;
  for (const Buffer& buffer : wanted) {
    of_buffers[buffer.plain] = state_arrays(buffer, buffer.encoding_in(formats), blocks);
  }
  return py::make_tuple(of_buffers, state_arrays(formats, group.precision));
}

// The names of the buffers that a parameter of `ndim` dimensions has.
py::tuple buffers_for(const Form& form, std::size_t ndim) {
  const Program* program = form.program_for(ndim);
  py::list names;
  for (std::size_t k = 0; program && k < form.buffers.size(); ++k) {
    if (program->buffers >> k & 1) names.append(form.buffers[k].plain);
  }
  return names;
}

// What each pass over the elements reads and writes: Roles, and the names of buffers.
std::vector<std::pair<py::list, py::list>> passes_for(const Form& form, std::size_t ndim) {
  const auto names_of = [&](u16 roles) {
    py::list buffers;
    for (std::size_t k = 0; k < form.buffers.size(); ++k) {
      if (roles & buffer_role(k)) buffers.append(form.buffers[k].plain);
    }
    for (const Role role : {kGradient, kWeights, kAnyDirections, kAverages}) {
      if (roles & role) buffers.append(role);
    }
    return buffers;
  };
  std::vector<std::pair<py::list, py::list>> passes;
  const Program* program = form.program_for(ndim);
  for (const Stage& stage : program ? program->stages : std::vector<Stage>{}) {
    const u16 averages = stage.writes & kWeights ? kAverages : 0;
    if (stage.space != Space::kElements) continue;
    passes.emplace_back(names_of(stage.reads | averages), names_of(stage.writes | averages));
  }
  return passes;
}

// The dimensions that count a parameter's rows, and those that count its columns.
std::pair<py::tuple, py::tuple> axes_of(const GroupPrecision& group,
                                        const std::vector<std::int64_t>& shape) {
  const int ndim = static_cast<int>(shape.size());
  const Axes axes = group.axes_of(shape.data(), ndim);
  py::list rows, columns;
  for (int dim = 0; dim < ndim; ++dim) {
    if (axes.has(dim)) (dim == axes.rows ? rows : columns).append(dim);
  }
  return {rows, columns};
}

bool is_elementwise(const Schema& schema) {
  const auto& programs = schema.plain().programs;
  return std::all_of(programs.begin(), programs.end(),
                     [](const auto& program) { return !program || program->stages.size() == 1; });
}

// torch's name for it, or null for the parameter's own dtype widened to at least float32.
const char* dtype_name(const StateArray& array) {
  if (array.dtype == DType::kBFloat16) return "bfloat16";
  if (array.dtype == DType::kUInt8) return "uint8";
  if (array.dtype == DType::kInt16) return "int16";
  if (array.dtype == DType::kInt32) return "int32";
  return array.extent == Extent::kOne ? "float32" : nullptr;
}

void define_slots(py::module_& module) {
  py::enum_<Space>(module, "Space", py::module_local())
      .value("TENSOR", Space::kTensor)
      .value("MATRICES", Space::kMatrices)
      .value("ROWS", Space::kRows)
      .value("COLUMNS", Space::kColumns)
      .value("ELEMENTS", Space::kElements);
  py::enum_<Role>(module, "Role", py::module_local())
      .value("GRADIENT", kGradient)
      .value("WEIGHTS", kWeights)
      .value("ANY_DIRECTION", kAnyDirections)
      .value("DIRECTION", kDirections)
      .value("UNIT_DIRECTION", kUnitDirections)
      .value("ORTHOGONAL_DIRECTION", kOrthogonalDirections)
      .value("AVERAGE", kAverages);
  py::enum_<Fold>(module, "Fold", py::module_local())
      .value("ADD", Fold::kAdd)
      .value("ADD_SQUARES", Fold::kAddSquares)
      .value("MAX", Fold::kMax);
  py::enum_<Slot::Kind>(module, "SlotKind", py::module_local())
      .value("SUM", Slot::kSum)
      .value("KEPT", Slot::kKept)
      .value("STORED", Slot::kStored)
      .value("LENGTH", Slot::kLength);
  py::class_<Slot>(module, "Slot", py::module_local())
      .def(py::init<Slot::Kind, Space, int, Fold>())
      .def_readonly("kind", &Slot::kind)
      .def_readonly("space", &Slot::space)
      .def_readonly("index", &Slot::index)
      .def_readonly("fold", &Slot::fold);
  module.def("buffer_role", buffer_role);
  py::enum_<Exchange>(module, "Exchange", py::module_local())
      .value("SUMS", Exchange::kSums)
      .value("MATRICES", Exchange::kMatrices);
  module.attr("TRUST_RATIO") = lamb::kRatio;
}

void define_state(py::module_& module) {
  py::enum_<Extent>(module, "Extent", py::module_local())
      .value("ONE", Extent::kOne)
      .value("EACH_ELEMENT", Extent::kEachElement)
      .value("EACH_BLOCK", Extent::kEachBlock)
      .value("SIDE", Extent::kSide);
  py::enum_<BlockOrder>(module, "BlockOrder", py::module_local())
      .value("ROW_MAJOR", BlockOrder::kRowMajor)
      .value("CHANNELS_LAST", BlockOrder::kChannelsLast)
      .value("NONE", BlockOrder::kNone);
  py::enum_<Encoding>(module, "Encoding", py::module_local())
      .value("PLAIN", Encoding::kPlain)
      .value("BFLOAT16", Encoding::kBFloat16)
      .value("INT8", Encoding::kInt8)
      .value("INT4", Encoding::kInt4);
  py::class_<StateArray>(module, "StateArray", py::module_local())
      .def_readonly("key", &StateArray::key)
      .def_readonly("extent", &StateArray::extent)
      .def_property_readonly("dtype", dtype_name)
      .def_readonly("blocks", &StateArray::blocks)
      .def_readonly("encoding", &StateArray::encoding)
      .def_readonly("items_in_block", &StateArray::items_in_block)
      .def_readonly("space", &StateArray::space);
  py::class_<GroupPrecision>(module, "GroupPrecision", py::module_local())
      .def("buffers_for",
           [](const GroupPrecision& g, std::size_t ndim) { return buffers_for(*g.form, ndim); })
      .def("dimensions_seen",
           [](const GroupPrecision& g, const std::vector<std::int64_t>& shape) {
             return g.dimensions_seen(shape.data(), static_cast<int>(shape.size()));
           })
      .def("axes_of", axes_of)
      .def("cuts_blocks",
           [](const GroupPrecision& g, const std::vector<std::int64_t>& shape) {
             return g.cuts_blocks(shape.data(), static_cast<int>(shape.size()));
           })
      .def(
          "program_for",
          [](const GroupPrecision& g, std::size_t ndim) { return g.form->program_for(ndim); },
          py::return_value_policy::reference)
      .def("passes_for",
           [](const GroupPrecision& g, std::size_t ndim) { return passes_for(*g.form, ndim); })
      .def_property_readonly("averages",
                             [](const GroupPrecision& g) { return g.precision.averages; })
      .def_property_readonly("may_be_random",
                             [](const GroupPrecision& g) { return g.precision.may_be_random(); })
      .def_property_readonly("is_coded",
                             [](const GroupPrecision& g) { return is_coded(g.precision.state); })
      .def("describe_state", describe_state);
  module.def("encodings_of", [](const std::string& buffer) {
    std::vector<std::vector<StateArray>> all;
    for (const NamedEncoding& each : kEncodings) {
      for (int order = 0; order < (is_coded(each.encoding) ? kBlockOrders : 1); ++order) {
        all.push_back(state_arrays(Buffer(buffer), each.encoding, BlockOrder{order}));
      }
    }
    return all;
  });
  module.def("state_dtype_name", [](py::handle value) {
    const NamedEncoding* encoding = encoding_named(value);
    return encoding ? encoding->name : nullptr;
  });

  const auto besides_buffers = [](DType param) {
    return state_arrays({param, param, Encoding::kBFloat16, Rounding::kWithMaster},
                        {true, false, Encoding::kBFloat16, true, true});
  };
  module.attr("MASTERS") = py::dict(py::arg("bfloat16") = besides_buffers(DType::kBFloat16)[1],
                                    py::arg("float16") = besides_buffers(DType::kFloat16)[1]);
  module.attr("RANDOM_ID") = besides_buffers(DType::kFloat16)[2];
  module.attr("AVERAGE") = besides_buffers(DType::kFloat16)[3];
  module.attr("AVERAGE_COUNT") = besides_buffers(DType::kFloat16)[4];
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
  define_slots(module);
  define_state(module);
  define_matrix_options(module);
  py::class_<Schema>(module, "Schema", py::module_local())
      .def("check",
           [](const Schema& schema, const py::dict& group, const py::dict& defaults,
              std::size_t index) {
             GroupOptions(schema, group, defaults, index, GroupOptions::kAll);
           })
      .def("precision_of",
           [](const Schema& schema, const py::dict& group, const py::dict& defaults,
              std::size_t index) {
             return GroupOptions(schema, group, defaults, index, GroupOptions::kShapes).precision();
           })
      .def("matrix_options",
           [](const Schema& schema, const py::dict& group, const py::dict& defaults,
              std::size_t index) -> std::optional<MatrixOptions> {
             const auto options =
                 GroupOptions(schema, group, defaults, index, GroupOptions::kShapes)
                     .matrix_options();
             return options ? std::optional(*options) : std::nullopt;
           })
      .def_property_readonly("exchanges", &Schema::exchanges)
      .def("for_group", &Schema::for_group, py::return_value_policy::reference)
      .def("required_buffers",
           [](const Schema& s, std::size_t ndim) { return buffers_for(s.plain(), ndim); })
      .def("take_ranges_of", &Schema::take_ranges_of)
      .def("flattens",
           [](const Schema& s, std::size_t ndim) {
             const Program* program = s.plain().program_for(ndim);
             return program && program->flattens;
           })
      .def_property_readonly("side_spaces",
                             [](const Schema& s) {
                               py::dict spaces;
                               for (const Buffer& buffer : s.widest().buffers) {
                                 if (buffer.space != Space::kElements)
                                   spaces[buffer.plain] = buffer.space;
                               }
                               return spaces;
                             })
      .def_property_readonly("buffers", [](const Schema& s) { return s.widest().names; })
      .def_property_readonly("signed_buffers",
                             [](const Schema& s) { return s.widest().signed_names; })
      .def_property_readonly("fallback", [](const Schema& s) { return s.fallback.get(); })
      .def_property_readonly("is_elementwise", is_elementwise)
      .def_readwrite("least_factored", &Schema::least_factored)
      .def_readwrite("avoids_masters", &Schema::avoids_masters)
      .def_readonly("depends_on_shapes", &Schema::depends_on_shapes);
  for (auto& [name, schema] : built_in_schemas()) module.attr(name) = std::move(schema);
}

}  // namespace fo
