// The GPU backend's constants, measured on an H100 80 GB.
#pragma once

#include "passes/pass.h"
#include "vendor/limits.h"

namespace fo::gpu {

using vendor::kWarp;
inline constexpr int kThreads = 256;
inline constexpr int kFoldThreads = 1024;

// A thread's share of each array: some chunks of consecutive elements, one access each. It takes
// that many in each of its rounds.
struct Share {
  int chunk;
  int chunks;
  int rounds = 1;
};

// A pass needs a larger share to keep memory busy if it has few arrays or narrow ones, and to pay
// for its block's reduction if it has sums. With sums, all variants have the same, so that a
// bfloat16 parameter's master adds up exactly as a float32 parameter does.
//
// With narrow state, instructions set the time, and a thread that took a single round would spend a
// sixth of its instructions on finding its tensor. On an H200, several rounds make Adam 16% faster
// with 8-bit moments, and 4 to 9% with bfloat16 moments. Prefetching the next round gains nothing.
template <class Variant>
FO_INLINE constexpr Share share_of(Outline pass) {
  if (!pass.stores) return {4, pass.loads <= 1 ? 8 : pass.loads == 2 ? 4 : 2};
  if (pass.has_inputs && pass.sums == 0 && pass.loads <= 2 && Variant::kParamBytes == 2)
    return {8, 2};
  if (pass.sums > 0 || pass.loads <= 2) return {4, 2};
  if (Variant::kStateBytes == 1) return Variant::kParamBytes == 2 ? Share{8, 1, 8} : Share{4, 2, 4};
  if (Variant::kStateBytes == 2 && Variant::kParamBytes == 2) return {8, 1, 4};
  return {4, Variant::kParamBytes == 2 || Variant::kStateBytes <= 2 ? 2 : 1};
}

template <class Variant>
FO_INLINE constexpr int tile_of(Outline pass) {
  const Share share = share_of<Variant>(pass);
  return kThreads * share.chunk * share.chunks * share.rounds;
}

// On the grid, a thread has this many columns, and walks down at most this many rows.
inline constexpr int kGridColumns = 8, kGridBand = 128;

// A unit of a transposed matrix has at most this many threads, so that a warp reads consecutive
// rows.
inline constexpr int kTransposedWidth = 4;

// How many rows a thread loads before it computes: about 64 bytes. On an H200, Adafactor's first
// pass is 12% faster so than with 128 bytes and two blocks to a multiprocessor, but only if it also
// prefetches. Its second pass, which has one array, is 9% faster without prefetching.
FO_INLINE constexpr int grid_rows_at_once(Outline pass, int element_bytes) {
  const int bytes = kGridColumns * element_bytes * pass.loads;
  return bytes <= 16 ? 4 : bytes <= 32 ? 2 : 1;
}

// How many times that many rows ahead it prefetches.
FO_INLINE constexpr int grid_batches_ahead(Outline pass) { return pass.loads > 1 ? 2 : 0; }

// Blocks that a multiprocessor must fit; 0 leaves it to the compiler. Left alone, the 8-bit kernels
// take registers for three and run 6% slower; with five they spill. With bfloat16 moments, Adam is
// just over the registers for four. Adafactor's last pass is 7% faster with five than with four,
// unless a master or random words would make it spill.
template <class Pass, class Variant>
FO_INLINE constexpr int min_blocks() {
  constexpr Outline kPass = Pass::outline();
  const bool is_light =
      (kPass.loads == 1 || kPass.loads == 2) && sizeof(typename Variant::Real) == 4;
  if (kPass.space == Space::kTensor) return 0;
  if (kPass.is_on_grid) return is_light ? 3 : 2;
  if (Variant::kStateBytes == 1) return kPass.takes_statistics ? 3 : 4;
  if (kPass.has_inputs && is_light && kPass.stores && kPass.sums == 0) {
    return Variant::kMayHaveMaster || Variant::formats({}).is_random() ? 4 : 5;
  }
  return Variant::kStateBytes == 2 && kPass.loads <= 4 && kPass.sums == 0 ? 4 : 0;
}

template <class Pass, class Variant>
inline constexpr int kMinBlocks = min_blocks<Pass, Variant>();

// A fold gives each thread about this many partial sums.
inline constexpr int kFoldShare = 16;

// Tables travel as kernel arguments, and leave this room for their own heads and for the other
// arguments. A table of 32,000 bytes costs no more to launch than one of 8 KB.
inline constexpr int kTableBytes = (vendor::kArgumentBytes - 256) / 1000 * 1000;
inline constexpr int kPrepareTensors = kTableBytes / 1000 * 20;
inline constexpr int kPrepareOptions = (kTableBytes / 1000 + 1) / 2;

}  // namespace fo::gpu
