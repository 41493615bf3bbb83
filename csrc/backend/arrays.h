// The one description of each array that a tensor has in a call. Whatever binds, cuts, copies or
// compares arrays on the host goes by it.
#pragma once

#include <vector>

#include "core/operands.h"

namespace fo {

enum class Location : u8 { kBesideWeights, kHost };

// What an array has items for. kSide stands for the items of a side space.
enum class Extent : u8 { kOne, kEachElement, kEachBlock, kSide };

struct Array {
  int position;  // in Operands::arrays
  u16 role;
  Location location;
  DType dtype;  // of its items
  Extent extent = Extent::kEachElement;
  Space space = Space::kElements;
  bool is_state = true;   // whether `optimizer.state` holds it
  u8 items_in_block = 1;  // under kEachBlock

  i64 items_for(i64 elements) const {
    return extent == Extent::kEachBlock ? blocks_in(elements) * items_in_block : elements;
  }

  // The bytes that stand for that many of the tensor's elements. A side space's are never cut.
  i64 bytes_for(i64 elements) const {
    return extent == Extent::kSide ? 0 : size_of(dtype) * items_for(elements);
  }

  // Where the items of a tensor start that belong to `element`, or null if it lacks this array.
  void* in(const Operands& tensor, i64 element) const {
    u8* first = static_cast<u8*>(tensor.arrays[position]);
    return first ? first + bytes_for(element) : nullptr;
  }
};

using Arrays = std::vector<Array>;

// For an array that has an item for each element, and is no state.
inline Array beside_state(int position, u16 role, DType dtype,
                          Location location = Location::kBesideWeights) {
  return {position, role, location, dtype, Extent::kEachElement, Space::kElements, false};
}

inline Arrays input_and_output(Formats formats, Location of_input = Location::kBesideWeights) {
  return {beside_state(kInput, kGradient, formats.input, of_input),
          beside_state(kOutput, kWeights, formats.output)};
}

inline Array master_array(Formats formats, Location location) {
  return {kMaster, kWeights, location, formats.master()};
}

inline Array average_array(Formats formats, Location location) {
  return {kAverage, kAverages, location, formats.plain()};
}

// Of buffer `k`: its values, and then any scales.
inline Arrays buffer_arrays(int k, Space space, Encoding encoding, DType plain, Location location) {
  Array values{kFirstState + k, buffer_role(k), location, plain, Extent::kEachElement, space};
  if (space != Space::kElements) values.extent = Extent::kSide;
  if (encoding == Encoding::kBFloat16) values.dtype = DType::kBFloat16;
  if (!is_coded(encoding)) return {values};
  values.dtype = DType::kUInt8;
  if (encoding == Encoding::kInt4) {
    values.extent = Extent::kEachBlock;
    values.items_in_block = kScaleBlock / 2;
  }
  return {values, {kFirstScales + k, values.role, location, DType::kInt16, Extent::kEachBlock}};
}

inline Arrays direction_arrays(Formats formats) {
  return {beside_state(kDirection, kDirections, DType::kBFloat16),
          beside_state(kUnitDirection, kUnitDirections, formats.iterated),
          beside_state(kOrthogonalDirection, kOrthogonalDirections, formats.iterated)};
}

}  // namespace fo
