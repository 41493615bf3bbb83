#include "backend/chunks.h"

#include <algorithm>
#include <stdexcept>

namespace fo {

std::vector<Chunk> plan_chunks(const std::vector<TransferSize>& tensors, i64 chunk_bytes) {
  std::vector<Chunk> chunks;
  i64 used = chunk_bytes;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const auto [size, granule_bytes] = tensors[index];
    if (granule_bytes == 0 && size > 0) {
      if (chunks.empty()) chunks.emplace_back();
      chunks.back().push_back({index, 0, size, 0});
      continue;
    }
    if (granule_bytes > chunk_bytes) {
      throw std::length_error("a chunk is too small for any part of a tensor");
    }
    for (i64 begin = 0; begin < size;) {
      if (used + granule_bytes > chunk_bytes) {
        chunks.emplace_back();
        used = 0;
      }
      const i64 count = std::min(size - begin, (chunk_bytes - used) / granule_bytes * kGranule);
      chunks.back().push_back({index, begin, count, used});
      begin += count;
      used += granules_in(count) * granule_bytes;
      used = (used + kPieceAlignment - 1) / kPieceAlignment * kPieceAlignment;
    }
  }
  return chunks;
}

}  // namespace fo
