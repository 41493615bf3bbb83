// The CUDA backend's constants, measured on an H100 80 GB.
#pragma once

#include "core/portable.h"

namespace fo::cuda {

inline constexpr int kThreads = 256;
inline constexpr int kFoldThreads = 1024;

// A thread's share of each array: some chunks of consecutive elements, one access each.
struct Share {
  int chunk;
  int chunks;
};

// A pass needs a larger share to keep memory busy if it has few arrays or narrow ones, and to pay
// for its block's reduction if it has sums. With sums, all variants have the same, so that a
// bfloat16 parameter's master adds up exactly as a float32 parameter does.
template <class Pass, class Variant>
FO_INLINE constexpr Share share_of() {
  if (!Pass::kWrites) return {4, 8};
  if (Pass::kSums > 0) return {4, 2};
  if (Pass::kStates == 0) return {4, 2};
  if (Variant::kParamBytes == 2 && Variant::kStateBytes <= 2) return {8, 1};
  return {4, Variant::kParamBytes == 2 || Variant::kStateBytes <= 2 ? 2 : 1};
}

template <class Pass, class Variant>
inline constexpr int kTile =
    kThreads * share_of<Pass, Variant>().chunk * share_of<Pass, Variant>().chunks;

// Blocks that a multiprocessor must fit; 0 leaves it to the compiler. Left alone, the 8-bit kernels
// take registers for three and run 6% slower; with five they spill.
template <class Variant>
inline constexpr int kMinBlocks = Variant::kStateBytes == 1 ? 4 : 0;

// Tables travel as kernel arguments, which hold at most 32,764 bytes. A full-sized one costs no
// more to launch than one of 8 KB.
inline constexpr int kTableBytes = 32000;
inline constexpr int kPrepareTensors = 768;
inline constexpr int kPrepareOptions = 24;

}  // namespace fo::cuda
