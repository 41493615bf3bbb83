// formats/philox.h for vectors: each four lanes hold one counter, so words come out in element
// order.
#pragma once

#include "core/shard.h"
#include "cpu/vector.h"
#include "formats/philox.h"

namespace fo::cpu {
namespace {

// For elements of a shard, from `element`, that do not make whole quads of their tensor.
template <int kCount>
__attribute__((noinline)) Pack<u32, kCount> scattered_words(RandomStream stream,
                                                            const IndexMap& map, u64 element) {
  Pack<u32, kCount> words;
  Pack<u32, 4> quad{};
  for (u64 i = 0, known = ~u64{0}; i < kCount; ++i) {
    const u64 index = map.whole_index(element + i);
    if (index / 4 != known) quad = Philox::words(stream, known = index / 4);
    words[i] = word_at(quad, index);
  }
  return words;
}

#if defined(FO_ISA_scalar)

template <int kCount>
FO_INLINE Pack<u32, kCount> random_words(const RandomStream& stream, i64 first) {
  Pack<u32, kCount> words;
  for (int i = 0; i < kCount; i += 4) {
    const Pack<u32, 4> quad = Philox::words(stream, (first + i) / 4);
    for (int j = 0; j < 4; ++j) words[i + j] = quad[j];
  }
  return words;
}

#else

// {even, odd, even + step, odd, even + 2 * step, ...}
FO_INLINE Longs alternating(u64 even, u64 odd, u64 step = 0) {
  Longs index;
  FO_UNROLL
  for (u64 lane = 0; lane < sizeof(Longs) / sizeof(u64); ++lane) index[lane] = lane;
  return (index & 1) == 0 ? even + (index >> 1) * step : Longs{} + odd;
}

template <int kCount>
FO_INLINE Pack<Words, kCount> random_words(const RandomStream& stream, i64 first) {
  const Words multipliers = Words(alternating(Philox::kMultiplier0, Philox::kMultiplier1));
  const Words key_step = Words(alternating(Philox::kKeyStep0, Philox::kKeyStep1));
  Words key = Words(alternating(stream.key[0], stream.key[1]));
  Pack<Words, kCount> x;
  FO_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const u64 quad = stream.first_quad + static_cast<u64>(first + i * Math<Floats>::kLanes) / 4;
    x[i] = Words(alternating(quad, u64{stream.id} << 32 | stream.step, 1));
  }
  FO_UNROLL
  for (int round = 0; round < Philox::kRounds; ++round) {
    FO_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const Words products = isa::multiply_even(x[i], multipliers);
      x[i] = isa::reverse_fours(products) ^ Words(Longs(x[i]) >> 32) ^ key;
    }
    key += key_step;
  }
  return x;
}

#endif

}  // namespace
}  // namespace fo::cpu
