// The CUDA backend's constants, measured on an H100 80 GB.
#pragma once

#include "core/portable.h"

namespace fo::cuda {

inline constexpr int kThreads = 256;
inline constexpr int kFoldThreads = 1024;

// Consecutive elements in one access by one thread: 16 bytes of floats.
inline constexpr int kChunk = 4;

#ifndef FO_C1
#define FO_C1 8
#endif
#ifndef FO_C2
#define FO_C2 2
#endif
#ifndef FO_CS
#define FO_CS 2
#endif
#ifndef FO_CH
#define FO_CH 2
#endif
#ifndef FO_TABLE
#define FO_TABLE 16000
#endif

// Accesses per thread and array. A pass needs more of them to keep memory busy if it has few arrays
// or narrow ones, and to pay for its block's reduction if it has sums. With sums, all variants have
// the same, so that a bfloat16 parameter's master adds up as a float32 parameter does.
template <class Pass, class Variant>
FO_INLINE constexpr int chunks_for() {
  if (!Pass::kWrites) return FO_C1;
  if (Pass::kSums > 0) return FO_CS;
  if (Pass::kStates == 0) return FO_C2;
  return Variant::kHalves ? FO_CH : 1;
}

template <class Pass, class Variant>
inline constexpr int kTile = kThreads * kChunk * chunks_for<Pass, Variant>();

// Tables travel as kernel arguments, which hold at most 32,764 bytes. A launch copies the whole
// table, however little of it is in use.
inline constexpr int kTableBytes = FO_TABLE;
inline constexpr int kPrepareTensors = 448;
inline constexpr int kPrepareOptions = 24;

}  // namespace fo::cuda
