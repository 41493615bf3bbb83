// The CUDA backend's constants, measured on an H100 80 GB.
#pragma once

#include "core/portable.h"

namespace fo::cuda {

inline constexpr int kThreads = 256;
inline constexpr int kFoldThreads = 1024;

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

#ifndef FO_CN
#define FO_CN 1
#endif
#ifndef FO_MINB
#define FO_MINB 0
#endif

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
  if (!Pass::kWrites) return {4, FO_C1};
  if (Pass::kSums > 0) return {4, FO_CS};
  if (Pass::kStates == 0) return {4, FO_C2};
  if (Variant::kParamBytes == 2 && Variant::kStateBytes <= 2) return {8, FO_CN};
  return {4, Variant::kParamBytes == 2 || Variant::kStateBytes <= 2 ? FO_CH : 1};
}

template <class Pass, class Variant>
inline constexpr int kTile =
    kThreads * share_of<Pass, Variant>().chunk * share_of<Pass, Variant>().chunks;

// Tables travel as kernel arguments, which hold at most 32,764 bytes. A launch copies the whole
// table, however little of it is in use.
inline constexpr int kTableBytes = FO_TABLE;
inline constexpr int kPrepareTensors = 448;
inline constexpr int kPrepareOptions = 24;

}  // namespace fo::cuda
