// output += factor * input, where the input is float32 noise.
#pragma once

#include "passes/pass.h"

namespace fo {

struct AddNoise {
  struct Args {
    Number factor;
  };

  using Variants = OpVariants;
  static FO_INLINE constexpr Outline outline() { return {kInputAndOutput, 2, true}; }

  template <class Real>
  struct Constants {
    bool idle;
    Real factor;
  };

  template <class Real>
  static FO_INLINE Constants<Real> begin(const Args& args, u32) {
    const Real factor = read(args.factor);
    return {factor == 0, factor};
  }

  template <class, class Lanes, class Real>
  static FO_INLINE void run(const Lanes& lanes, const Constants<Real>& constants, Formats formats,
                            void* const* arrays, Tally<Lanes>*) {
    const Values<Lanes> noise = load(lanes, DType::kFloat32, arrays[kInput]);
    Values<Lanes> values = load(lanes, formats.output, arrays[kOutput]);
    FO_UNROLL
    for (int i = 0; i < Lanes::kValues; ++i) values[i] = fma(constants.factor, noise[i], values[i]);
    store(lanes, formats.output, arrays[kOutput], values);
  }
};

}  // namespace fo
