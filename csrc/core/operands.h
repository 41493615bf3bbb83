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

inline constexpr int kMaxOptions = 20;

// One group's hyperparameters, in the order of its rule's Option enum. Flags are 0 or 1.
using Options = Pack<Number, kMaxOptions>;

// Positions in Operands::arrays.
inline constexpr int kInput = 0;
inline constexpr int kOutput = 1;
inline constexpr int kMaster = 2;
inline constexpr int kAverage = 3;
inline constexpr int kMaxStates = 6;
inline constexpr int kFirstState = 4;
inline constexpr int kFirstScales = kFirstState + kMaxStates;
inline constexpr int kMaxArrays = kFirstScales + kMaxStates;

// What an array is for. The scratch is a 16-bit matrix that Muon's iteration works on.
enum Role : u16 { kGradient = 1, kWeights = 2, kScratch = 4, kAverages = 8, kBuffers = 63 << 4 };

// The one bit of kBuffers that stands for array `k` of the state.
FO_INLINE constexpr u16 buffer_role(int k) { return 16 << k; }

// One tensor's dense arrays, which hold their elements in the same order.
struct Operands {
  void* arrays[kMaxArrays];  // null where it has none
  i64 size;
  u32 tensor_index;  // where this tensor's scalars and results stand, among those of its device
  u32 options;       // index of its group's Options
  float* step;
  u32* id;                       // of its stream of random numbers; null if it needs none
  const Frame* frame = nullptr;  // in host memory; only if its program has side spaces
};

// What `size` elements take in one of Operands::arrays.
FO_INLINE i64 bytes_of(int array, Formats formats, i64 size) {
  if (array >= kFirstScales) return size_of(DType::kInt16) * blocks_in(size);
  if (array >= kFirstState) return size * size_of(formats.state_at(array - kFirstState));
  if (array == kAverage) return size * size_of(formats.plain());
  if (array == kMaster) return size * size_of(formats.master());
  return size * size_of(array == kInput ? formats.input : formats.output);
}

// How a pass with sums combines them: one result for each tensor, or one for all.
enum class Scope : u8 { kEachTensor, kAllTensors };

}  // namespace fo
