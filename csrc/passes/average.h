// The running average of the weights. For a tensor that has one, a backend calls these around each
// tile of a pass that moves the weights.
//
// They load the weights for themselves, from the cache. So they need no register while the rule
// computes and no kernel of their own, and a tensor without an average pays only for a test.
#pragma once

#include "formats/weights.h"

namespace fo {

// Before a parameter's first update.
template <class Variant, class Lanes>
FO_INLINE void start_average(const Lanes& lanes, Formats formats, void* const* arrays) {
  lanes.write(arrays[kAverage], load_weights<Variant>(lanes, formats, arrays));
}

// After each update. As torch.lerp does, it goes from the nearer end: see TensorScalars.
template <class Variant, class Lanes>
FO_INLINE void advance_average(const Lanes& lanes, Formats formats, void* const* arrays,
                               typename Variant::Real share, bool average_is_nearer) {
  Values<Lanes> average = lanes.template read<typename Lanes::Value>(arrays[kAverage]);
  const Values<Lanes> weights = load_weights<Variant>(lanes, formats, arrays);
  FO_UNROLL
  for (int i = 0; i < Lanes::kValues; ++i) {
    const auto gap = weights[i] - average[i];
    // The sum keeps an infinity that either side has, which the gap would turn into NaN.
    average[i] = is_finite(gap) ? fma(share, gap, average_is_nearer ? average[i] : weights[i])
                                : weights[i] + average[i];
  }
  lanes.write(arrays[kAverage], average);
}

}  // namespace fo
