// Philox4x32-10 (Salmon et al., 2011). Element i of a tensor gets the word that cuRAND gives after
// curand_init(seed, id << 32 | step, i), so no device keeps or advances a generator.
#pragma once

#include "core/portable.h"

namespace fo {

struct RandomStream {
  u32 key[2];
  u32 step;
  u32 id;
  u64 first_quad;  // not 0 only for a shard, or a piece cut from a tensor
};

struct Philox {
  static constexpr int kRounds = 10;
  static constexpr u32 kMultiplier0 = 0xd2511f53, kMultiplier1 = 0xcd9e8d57;
  static constexpr u32 kKeyStep0 = 0x9e3779b9, kKeyStep1 = 0xbb67ae85;

  // The words of elements 4 * quad to 4 * quad + 3.
  static FO_INLINE Pack<u32, 4> words(const RandomStream& stream, u64 quad) {
    quad += stream.first_quad;
    Pack<u32, 4> x{{static_cast<u32>(quad), static_cast<u32>(quad >> 32), stream.step, stream.id}};
    FO_UNROLL
    for (u32 round = 0; round < kRounds; ++round) {
      const u64 a = u64{kMultiplier0} * x[0], b = u64{kMultiplier1} * x[2];
      x = {{static_cast<u32>(b >> 32) ^ x[1] ^ (stream.key[0] + round * kKeyStep0),
            static_cast<u32>(b),
            static_cast<u32>(a >> 32) ^ x[3] ^ (stream.key[1] + round * kKeyStep1),
            static_cast<u32>(a)}};
    }
    return x;
  }
};

// The word of the element whose index is `index`, out of the four of its quad.
FO_INLINE u32 word_at(const Pack<u32, 4>& quad, u64 index) {
  return index & 2 ? (index & 1 ? quad[3] : quad[2]) : (index & 1 ? quad[1] : quad[0]);
}

}  // namespace fo
