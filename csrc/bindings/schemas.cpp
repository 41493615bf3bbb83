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
    of_buffers[buffer.plain] = arrays_of(buffer, formats.state, blocks);
  }
  return py::make_tuple(of_buffers, arrays_of(formats, group.precision.averages));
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
    for (const Role role : {kGradient, kWeights, kScratch, kAverages}) {
      if (roles & role) buffers.append(role);
    }
    return buffers;
  };
  std::vector<std::pair<py::list, py::list>> passes;
  const Program* program = form.program_for(ndim);
  for (const Stage& stage : program ? program->stages : std::vector<Stage>{}) {
    if (stage.goes_over_elements())
      passes.emplace_back(names_of(stage.reads), names_of(stage.writes));
  }
  return passes;
}

// Of each sum that a sweep takes: its turn, the space that it goes over, and its slot.
std::vector<std::tuple<int, Space, Slot>> side_sums_for(const Schema& schema, std::size_t ndim) {
  std::vector<std::tuple<int, Space, Slot>> sums;
  const Program* program = schema.plain.program_for(ndim);
  for (const Stage& stage : program ? program->stages : std::vector<Stage>{}) {
    for (const Slot& sum : stage.sweep.sums) sums.emplace_back(stage.turn, stage.sweep.space, sum);
  }
  return sums;
}

// The greatest value of `measure` among the stages of the schema's programs, and at least 0.
template <class Measure>
int most_among_stages(const Schema& schema, Measure measure) {
  int most = 0;
  for (const auto& program : schema.plain.programs) {
    for (std::size_t at = 0; program && at < program->stages.size(); ++at) {
      most = std::max<int>(most, measure(program->stages[at], at));
    }
  }
  return most;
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
      .value("SCRATCH", kScratch)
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
}

void define_state(py::module_& module) {
  using Extent = StateArray::Extent;
  py::enum_<Extent>(module, "Extent", py::module_local())
      .value("ONE", Extent::kOne)
      .value("EACH_ELEMENT", Extent::kEachElement)
      .value("EACH_BLOCK", Extent::kEachBlock)
      .value("SIDE", Extent::kSide);
  py::enum_<BlockOrder>(module, "BlockOrder", py::module_local())
      .value("ROW_MAJOR", BlockOrder::kRowMajor)
      .value("CHANNELS_LAST", BlockOrder::kChannelsLast)
      .value("NONE", BlockOrder::kNone);
  py::class_<StateArray>(module, "StateArray", py::module_local())
      .def_readonly("key", &StateArray::key)
      .def_readonly("extent", &StateArray::extent)
      .def_readonly("dtype", &StateArray::dtype)
      .def_readonly("blocks", &StateArray::blocks)
      .def_readonly("space", &StateArray::space);
  py::class_<GroupPrecision>(module, "GroupPrecision", py::module_local())
      .def("buffers_for",
           [](const GroupPrecision& g, std::size_t ndim) { return buffers_for(*g.form, ndim); })
      .def("passes_for",
           [](const GroupPrecision& g, std::size_t ndim) { return passes_for(*g.form, ndim); })
      .def_property_readonly("averages",
                             [](const GroupPrecision& g) { return g.precision.averages; })
      .def_property_readonly("may_be_random",
                             [](const GroupPrecision& g) { return g.precision.may_be_random(); })
      .def("describe_state", describe_state);
  module.def("encodings_of", [](const std::string& buffer) {
    std::vector<std::vector<StateArray>> all;
    for (const NamedEncoding& each : kEncodings) {
      for (int order = 0; order < (each.dtype == DType::kUInt8 ? kBlockOrders : 1); ++order) {
        all.push_back(arrays_of(Buffer(buffer), each.dtype, BlockOrder{order}));
      }
    }
    return all;
  });
  module.def("state_dtype_name", [](py::handle value) {
    const NamedEncoding* encoding = encoding_named(value);
    return encoding ? encoding->name : nullptr;
  });

  const auto besides_buffers = [](DType param) {
    return arrays_of({param, param, DType::kBFloat16, Rounding::kWithMaster}, true);
  };
  module.attr("MASTERS") = py::dict(py::arg("bfloat16") = besides_buffers(DType::kBFloat16)[1],
                                    py::arg("float16") = besides_buffers(DType::kFloat16)[1]);
  module.attr("RANDOM_ID") = besides_buffers(DType::kFloat16)[2];
  module.attr("AVERAGE") = besides_buffers(DType::kFloat16)[3];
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
      .def("check", [](const Schema& schema, const py::dict& group, const py::dict& defaults,
                       std::size_t index) { GroupOptions(schema, group, defaults, index, true); })
      .def("precision_of",
           [](const Schema& schema, const py::dict& group, const py::dict& defaults,
              std::size_t index) {
             return GroupOptions(schema, group, defaults, index, false).precision();
           })
      .def("matrix_options",
           [](const Schema& schema, const py::dict& group, const py::dict& defaults,
              std::size_t index) -> std::optional<MatrixOptions> {
             const auto options =
                 GroupOptions(schema, group, defaults, index, false).matrix_options();
             return options ? std::optional(*options) : std::nullopt;
           })
      .def_property_readonly("iterates", [](const Schema& s) { return s.plain.iterates(); })
      .def("for_group", &Schema::for_group, py::return_value_policy::reference)
      .def("required_buffers",
           [](const Schema& s, std::size_t ndim) { return buffers_for(s.plain, ndim); })
      .def("take_ranges_of", &Schema::take_ranges_of)
      .def("side_sums_for", side_sums_for)
      .def_readonly("takes_ema_decay", &Schema::takes_ema_decay)
      .def_property_readonly("side_spaces",
                             [](const Schema& s) {
                               py::dict spaces;
                               for (const Buffer& buffer : s.plain.buffers) {
                                 if (buffer.space != Space::kElements)
                                   spaces[buffer.plain] = buffer.space;
                               }
                               return spaces;
                             })
      .def_property_readonly("buffers", [](const Schema& s) { return s.widest().names; })
      .def_property_readonly("signed_buffers",
                             [](const Schema& s) { return s.widest().signed_names; })
      .def_property_readonly("fallback", [](const Schema& s) { return s.fallback.get(); })
      .def_property_readonly("is_elementwise",
                             [](const Schema& s) {
                               return most_among_stages(
                                          s, [](const Stage&, std::size_t at) { return at; }) == 0;
                             })
      .def_property_readonly("depends_on_shapes",
                             [](const Schema& s) {
                               const auto& programs = s.plain.programs;
                               return programs.size() > 1 || programs[0]->has_sides;
                             })
      .def_property_readonly("last_sweep_turn",
                             [](const Schema& s) {
                               return most_among_stages(
                                   s, [](const Stage& stage, std::size_t) { return stage.turn; });
                             })
      .def_property_readonly("exchanges_sums", [](const Schema& s) {
        return s.plain.programs[0] && s.plain.programs[0]->has(Stage::kExchange);
      });
  for (auto& [name, schema] : built_in_schemas()) module.attr(name) = std::move(schema);
}

}  // namespace fo
