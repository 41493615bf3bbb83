// What python/fused_optim/_jit needs in order to compile and load a traced rule.
#include <pybind11/stl.h>

#include "bindings/definitions.h"
#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "engine/programs.h"
#include "gpu/backend.h"
#include "planner/evaluation.h"
#include "planner/schemas.h"
#include "rules/rule.h"
#include "vendor/compiler.h"

namespace fo {
namespace {

const std::map<std::string, std::string>& headers() {
  static const std::map<std::string, std::string> texts = {
#include "headers.inc"
  };
  return texts;
}

py::bytes compile_for_gpu(const std::string& source, const std::vector<std::string>& options) {
  std::string image;
  {
    const py::gil_scoped_release release;
    image = vendor::compile(source, headers(), options);
  }
  return image;
}

// compile(gpu, index among StepVariants, whether it is for statistics) returns a Compiled.
Program make_program(u32 scalars_bytes, u8 buffers, bool flattens, py::object compile) {
  Program program =
      traced_program(scalars_bytes, [compile](Device device, int variant, bool statistics) {
        return compile(device.gpu, variant, statistics).cast<Compiled>();
      });
  program.buffers = buffers;
  program.flattens = flattens;
  return program;
}

}  // namespace

void define_jit(py::module_& module) {
  py::class_<Compiled>(module, "Compiled", py::module_local());
  module.attr("MAX_STATES") = kMaxStates;
  module.attr("MAX_OWN_OPTIONS") = kMaxOptions - kFirstOwnOption;
  module.attr("ITERATION_OPTIONS") = int{Iteration::kOptions} - kFirstOwnOption;
  module.attr("ITERATION_BYTES") = sizeof(Iteration::Scalars<double>);
  module.attr("SCALARS_HEAD_BYTES") = sizeof(ScalarsHead);
  py::class_<Program, std::shared_ptr<Program>>(module, "Program", py::module_local())
      .def(py::init(&make_program))
      .def_readonly("iterates", &Program::iterates)
      .def_readonly("exchanges", &Program::exchanges)
      .def_property_readonly("looks_at_matrices", &Program::looks_at_matrices)
      .def("sums_before", &Program::sums_before)
      .def("add_exchange", [](Program& program, Exchange kind) { program.add(kind); })
      .def("add_pass", [](Program& program, Space space, bool is_on_grid, u16 reads, u16 writes,
                          std::vector<Slot> inputs, std::vector<Slot> outputs, bool is_owners) {
        const int pass = static_cast<int>(program.stages.size());
        program.add({space, is_on_grid, reads, writes, inputs, outputs, pass, 0, 0, is_owners});
      });
  py::class_<Formula>(module, "Formula", py::module_local())
      .def(py::init(&make_formula))
      .def("evaluate", evaluate_on);
  module.def("traced_schema", traced_schema);
  module.def("headers", headers);
  module.def("isa_flags", [] { return cpu::active_isa().flags; });
  module.def("load_for_cpu", cpu::load);
  module.def("gpu_compiler_version", vendor::compiler_version);
  module.def("gpu_compiler_targets", vendor::compiler_targets);
  module.def("compile_for_gpu", compile_for_gpu);
  module.def("load_for_gpu", gpu::load, py::call_guard<py::gil_scoped_release>());
}

}  // namespace fo
