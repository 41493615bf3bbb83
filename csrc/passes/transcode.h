// Between plain float32, which stands in the input's place, and the formats that steps use.
#pragma once

#include "formats/state.h"
#include "formats/weights.h"
#include "passes/pass.h"

namespace fo {

struct Transcode {
  enum class Direction : u8 { kEncodeState, kDecodeState, kEncodeWeights, kDecodeWeights };

  struct Args {
    static constexpr bool idle = false;
    Direction direction;
    bool signed_state;
  };

  using Variants = List<AnyFormats<float, true>>;
  static FO_INLINE constexpr Outline outline() {
    return {kInputAndOutput | 1u << kMaster | 1u << kFirstState | 1u << kFirstScales, 3, true};
  }

  template <class Real>
  static FO_INLINE Args begin(const Args& args, u32) {
    return args;
  }

  template <class Variant, class Lanes>
  static FO_INLINE void run(const Lanes& lanes, const Args& args, Formats formats,
                            void* const* arrays, Tally<Lanes>*) {
    if (args.direction == Direction::kEncodeState) {
      BitsOf<Lanes> halfway;  // rounds to nearest
      FO_UNROLL
      for (int i = 0; i < Lanes::kValues; ++i) halfway[i] = typename Lanes::Bits{} + 0x80000000u;
      const Values<Lanes> values = load(lanes, DType::kFloat32, arrays[kInput]);
      store_state<Variant>(lanes, formats, arrays, 0, args.signed_state, values, halfway);
    } else if (args.direction == Direction::kEncodeWeights) {
      store_weights<Variant>(lanes, formats, arrays, load(lanes, DType::kFloat32, arrays[kInput]),
                             {});
    } else {
      store(lanes, DType::kFloat32, arrays[kInput],
            args.direction == Direction::kDecodeWeights
                ? load_weights<Variant>(lanes, formats, arrays)
                : load_state<Variant>(lanes, formats, arrays, 0, args.signed_state));
    }
  }
};

}  // namespace fo
