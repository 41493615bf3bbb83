// output = factor * input.
#pragma once

#include "passes/pass.h"

namespace fo {

struct Scale {
  struct Args {
    Number factor;
    bool* saw_nonfinite;  // raised for an inf or NaN input. Null: in place, and nobody asks
  };

  using Variants = OpVariants;
  static FO_INLINE constexpr Outline outline() { return {kInputAndOutput, 2, true}; }

  template <class Real>
  struct Constants {
    bool idle;
    Real factor;
    bool* saw_nonfinite;
  };

  template <class Real>
  static FO_INLINE Constants<Real> begin(const Args& args, u32) {
    const Real factor = read(args.factor);
    return {factor == 1 && !args.saw_nonfinite, factor, args.saw_nonfinite};
  }

  template <class, class Lanes, class Real>
  static FO_INLINE void run(const Lanes& lanes, const Constants<Real>& constants, Formats formats,
                            void* const* arrays, Tally<Lanes>*) {
    Values<Lanes> values = load(lanes, formats.input, arrays[kInput]);
    typename Lanes::Value poison{};  // zero unless an input is inf or NaN
    FO_UNROLL
    for (int i = 0; i < Lanes::kValues; ++i) {
      poison += values[i] - values[i];
      values[i] *= constants.factor;
    }
    store(lanes, formats.output, arrays[kOutput], values);
    if (constants.saw_nonfinite && any_nonfinite(poison)) lanes.raise(constants.saw_nonfinite);
  }
};

}  // namespace fo
