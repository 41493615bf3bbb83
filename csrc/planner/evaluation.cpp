#include "planner/evaluation.h"

namespace fo {
namespace {

struct Evaluation : Call {
  Evaluation() : Call(1) {}
  using Call::backend_on;
};

}  // namespace

Formula make_formula(int inputs, const std::vector<std::pair<std::string, std::vector<int>>>& calls,
                     const std::vector<int>& outputs) {
#define FO_NAME(name) #name,
  static const std::vector<std::string> names{FO_FUNCTIONS(FO_NAME, FO_NAME, FO_NAME)};
#undef FO_NAME
  Formula formula{};
  formula.inputs = inputs;
  if (inputs > Formula::kMaxInputs || calls.size() > Formula::kMaxCalls ||
      outputs.size() > Formula::kMaxOutputs) {
    throw py::value_error(
        py::str("it may be {} numbers, which {} operations make from {} inputs and constants")
            .format(Formula::kMaxOutputs, Formula::kMaxCalls, Formula::kMaxInputs));
  }
  for (const auto& [name, arguments] : calls) {
    const auto found = std::find(names.begin(), names.end(), name);
    if (found == names.end() || arguments.size() > 3) throw py::key_error(name);
    Formula::Call& call = formula.call[formula.calls++];
    call.function = static_cast<Formula::Function>(found - names.begin());
    std::copy(arguments.begin(), arguments.end(), call.arguments);
  }
  for (const int output : outputs) formula.output[formula.outputs++] = static_cast<u8>(output);
  return formula;
}

void evaluate_on(Formula formula, int gpu, const py::list& inputs, const py::list& outputs) {
  const Device device{gpu};
  Evaluation call;
  for (int i = 0; i < formula.inputs; ++i) formula.input[i] = call.number(inputs[i], device);
  for (int i = 0; i < formula.outputs; ++i) {
    formula.place[i] = static_cast<double*>(result_memory(outputs[i], device, sizeof(double)));
  }
  call.backend_on(device)->evaluate(formula);
}

}  // namespace fo
