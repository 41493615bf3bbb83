// The plain data that the host hands to kernels.
#pragma once

#include "core/dtype.h"
#include "core/frame.h"

namespace fo {

// A value known on the host, or one element in the memory of the device that will read it.
struct Number {
  u64 bits = 0;  // a double, or an address
  DType dtype = DType::kFloat64;
  bool indirect = false;

  static FO_INLINE Number of(double value) { return {bit_cast<u64>(value)}; }
  static FO_INLINE Number at(const void* address, DType dtype) {
    return {reinterpret_cast<u64>(address), dtype, true};
  }
  FO_INLINE bool operator==(const Number& other) const {
    return bits == other.bits && dtype == other.dtype && indirect == other.indirect;
  }
};

inline constexpr int kMaxOptions = 24;

// One group's hyperparameters, in the order of its rule's Option enum. Flags are 0 or 1.
using Options = Pack<Number, kMaxOptions>;

// Where kernels find each of a tensor's arrays in Operands::arrays. The host goes by the
// descriptions in backend/arrays.h.
inline constexpr int kInput = 0, kOutput = 1, kMaster = 2, kAverage = 3;
inline constexpr int kDirection = 4, kUnitDirection = 5, kOrthogonalDirection = 6;
inline constexpr int kMaxStates = 6;
inline constexpr int kFirstState = 7;
inline constexpr int kFirstScales = kFirstState + kMaxStates;
inline constexpr int kMaxArrays = kFirstScales + kMaxStates;

// What an array is for. The three directions are those of rules/iteration.h, in the workspace.
enum Role : u16 {
  kGradient = 1,
  kWeights = 2,  // with any master
  kAverages = 4,
  kDirections = 8,
  kUnitDirections = 16,
  kOrthogonalDirections = 32,
  kAnyDirections = kDirections | kUnitDirections | kOrthogonalDirections,
  kBuffers = 63 << 6,
};

// The one bit of kBuffers that stands for buffer `k`, with any scales.
FO_INLINE constexpr u16 buffer_role(int k) { return 64 << k; }

// The bits of the first `count` buffers.
FO_INLINE constexpr u16 buffer_roles(int count) { return buffer_role(count) - buffer_role(0); }

// One tensor's dense arrays, which hold their elements in the same order. All that an op on lists
// needs is in the first cache line.
struct Operands {
  i64 size = 0;
  u32 tensor_index = 0;  // where its scalars and results stand, among those of its device
  u32 whole_index = 0;   // the same, or for a piece that of the tensor which it is cut from
  void* arrays[kMaxArrays] = {};  // null where it has none
  float* step = nullptr;
  u32* id = nullptr;          // of its stream of random numbers; null if it needs none
  float* averaged = nullptr;  // how many updates its average has had; only under ema_warmup
  Frame* frame = nullptr;     // in host memory; only if its program needs one
  u32 options = 0;            // index of its group's Options
};

// How a pass with sums combines them: one result for each tensor, or one for all.
enum class Scope : u8 { kEachTensor, kAllTensors };

}  // namespace fo
