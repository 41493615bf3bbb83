// Element types, and how one tensor's arrays are stored.
#pragma once

#include "core/portable.h"

namespace fo {

enum class DType : u8 { kFloat32, kBFloat16, kFloat16, kFloat64, kUInt8, kInt16, kInt32 };

FO_INLINE constexpr bool is_float(DType dtype) { return dtype <= DType::kFloat64; }

FO_INLINE constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::kUInt8: return 1;
    case DType::kFloat32:
    case DType::kInt32: return 4;
    case DType::kFloat64: return 8;
    default: return 2;
  }
}

// How a weight computed in float32 gets into a 16-bit parameter. See formats/weights.h.
enum class Rounding : u8 { kNearest, kWithMaster, kStochastic };

// How a buffer is stored: in the dtype that its step computes in, as bfloat16, or as codes of 8
// or 4 bits with scales. See formats/state.h.
enum class Encoding : u8 { kPlain, kBFloat16, kInt8, kInt4 };

FO_INLINE constexpr bool is_coded(Encoding encoding) { return encoding >= Encoding::kInt8; }

// Coded state has an int16 scale for this many consecutive elements. See formats/blocks.h.
inline constexpr int kScaleBlock = 32;

FO_INLINE constexpr i64 blocks_in(i64 size) { return (size + kScaleBlock - 1) / kScaleBlock; }

// In a step the input is the gradient and the output is the parameter.
struct Formats {
  DType input;
  DType output;
  Encoding state = Encoding::kPlain;  // of the buffers that may be narrow
  Rounding rounding = Rounding::kNearest;
  bool is_scattered = false;          // a shard whose random words are found through an IndexMap
  DType iterated = DType::kBFloat16;  // of Muon's matrices, while they are multiplied

  FO_INLINE constexpr bool is_double() const {
    return input == DType::kFloat64 || output == DType::kFloat64;
  }
  FO_INLINE constexpr DType plain() const {
    return is_double() ? DType::kFloat64 : DType::kFloat32;
  }
  FO_INLINE constexpr bool has_scales() const { return is_coded(state); }
  FO_INLINE constexpr bool has_master() const { return rounding == Rounding::kWithMaster; }
  FO_INLINE constexpr DType master() const {
    return output == DType::kBFloat16 ? DType::kInt16 : DType::kFloat32;
  }
  FO_INLINE constexpr bool is_random() const {
    return rounding == Rounding::kStochastic || state != Encoding::kPlain;
  }
  FO_INLINE constexpr bool operator==(const Formats& other) const {
    return input == other.input && output == other.output && state == other.state &&
           rounding == other.rounding && is_scattered == other.is_scattered &&
           iterated == other.iterated;
  }
};

}  // namespace fo
