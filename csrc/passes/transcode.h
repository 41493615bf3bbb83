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
      const bool is_staggered = formats.state == Encoding::kInt4 && !args.signed_state;
      const Values<Lanes> values = load(lanes, DType::kFloat32, arrays[kInput]);
      store_state<Variant>(lanes, formats, arrays, 0, args.signed_state, values,
                           thresholds(lanes, is_staggered));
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

 private:
  // In the place of random words. Halfway rounds to nearest, which on a grid of powers of two would
  // move a tensor of similar values by up to a third. So there each place in a block has its own.
  template <class Lanes>
  static FO_INLINE BitsOf<Lanes> thresholds(const Lanes& lanes, bool is_staggered) {
    constexpr int kCount = sizeof(BitsOf<Lanes>) / sizeof(u32), kLength = kCount / Lanes::kRuns;
    Pack<u32, kCount> words;
    FO_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const u32 place = static_cast<u32>(lanes.first_of_run(i / kLength)) + i % kLength;
      words[i] = is_staggered ? (place * 13 % kScaleBlock * 2 + 1) << 26 : 0x80000000u;
    }
    return bit_cast<BitsOf<Lanes>>(words);
  }
};

}  // namespace fo
