// Cutting a list of tensors into the chunks that an offloaded step moves at once.
#pragma once

#include <cstddef>
#include <vector>

#include "core/dtype.h"

namespace fo {

// A tensor is cut only at multiples of this many elements. So no block of coded state is split,
// and each array of a piece, its scales too, takes a multiple of the 16 bytes that kernels load.
inline constexpr i64 kGranule = 16 * kScaleBlock;

// A piece starts in its chunk at a multiple of this many bytes.
inline constexpr i64 kPieceAlignment = 256;

constexpr i64 granules_in(i64 size) { return (size + kGranule - 1) / kGranule; }

struct TransferSize {
  i64 size;           // elements
  i64 granule_bytes;  // of all the arrays that travel
};

struct Piece {
  std::size_t tensor;
  i64 begin;   // element of the tensor
  i64 size;    // elements
  i64 offset;  // byte of the chunk
};

using Chunk = std::vector<Piece>;

// Keeps the order, and leaves whole a tensor of which nothing travels. Throws std::length_error if
// a chunk cannot hold one granule.
std::vector<Chunk> plan_chunks(const std::vector<TransferSize>& tensors, i64 chunk_bytes);

}  // namespace fo
