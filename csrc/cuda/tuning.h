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
#ifndef FO_TABLE
#define FO_TABLE 16000
#endif

// Accesses per thread and array. A pass over few arrays needs more to keep memory busy, and a pass
// with sums more to pay for its block's reduction.
template <class Pass>
inline constexpr int kChunks = Pass::kArrays == 1   ? FO_C1
                               : Pass::kArrays == 2 ? FO_C2
                               : Pass::kSums > 0    ? FO_CS
                                                    : 1;

template <class Pass>
inline constexpr int kTile = kThreads * kChunk * kChunks<Pass>;

// Tables travel as kernel arguments, which hold at most 32,764 bytes. A launch copies the whole
// table, however little of it is in use.
inline constexpr int kTableBytes = FO_TABLE;
inline constexpr int kPrepareTensors = 512;
inline constexpr int kPrepareOptions = 32;

}  // namespace fo::cuda
