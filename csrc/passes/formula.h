// Arithmetic on a few numbers, given as data. It advances the state that a rule keeps in the groups
// with one launch, and so without waiting for the GPU.
#pragma once

#include "rules/functions.h"

namespace fo {

// clang-format off
#define FO_FUNCTIONS(ONE, TWO, THREE)                                                  \
  ONE(abs) ONE(bfloat16) ONE(largest) ONE(neg) ONE(round) ONE(sign) ONE(sqrt)          \
  TWO(add) TWO(div) TWO(eq) TWO(le) TWO(lt) TWO(maximum) TWO(minimum) TWO(mul) TWO(ne) \
  TWO(scalar_pow) TWO(sub) THREE(where) FO_LIBRARY_FUNCTIONS(ONE, TWO)
// clang-format on

struct Formula {
#define FO_ENUMERATOR(name) name,
  enum class Function : u8 { FO_FUNCTIONS(FO_ENUMERATOR, FO_ENUMERATOR, FO_ENUMERATOR) };
#undef FO_ENUMERATOR

  // Values are numbered in order: first the inputs, and then the result of each call.
  struct Call {
    Function function;
    u8 arguments[3];
  };

  static constexpr int kMaxInputs = 64, kMaxCalls = 192, kMaxOutputs = 32;

  int inputs, calls, outputs;
  Number input[kMaxInputs];
  Call call[kMaxCalls];
  u8 output[kMaxOutputs];
  double* place[kMaxOutputs];  // of each output; an input may be read from there
};

FO_INLINE double apply(Formula::Function function, double a, double b, double c) {
#define FO_ONE(name) \
  case Formula::Function::name: return fn::name(a);
#define FO_TWO(name) \
  case Formula::Function::name: return fn::name(a, b);
#define FO_THREE(name) \
  case Formula::Function::name: return fn::name(a, b, c);
  switch (function) { FO_FUNCTIONS(FO_ONE, FO_TWO, FO_THREE) }
#undef FO_ONE
#undef FO_TWO
#undef FO_THREE
  return 0;
}

FO_INLINE void evaluate(const Formula& formula) {
  double values[Formula::kMaxInputs + Formula::kMaxCalls];
  for (int i = 0; i < formula.inputs; ++i) values[i] = read(formula.input[i]);
  for (int i = 0; i < formula.calls; ++i) {
    const auto& [function, at] = formula.call[i];
    values[formula.inputs + i] = apply(function, values[at[0]], values[at[1]], values[at[2]]);
  }
  for (int i = 0; i < formula.outputs; ++i) *formula.place[i] = values[formula.output[i]];
}

}  // namespace fo
