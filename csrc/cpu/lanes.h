// The CPU's lanes (see formats/storage.h): one block of consecutive elements.
#pragma once

#include "cpu/random.h"
#include "cpu/tuning.h"
#include "cpu/vector.h"
#include "formats/storage.h"

namespace fo::cpu {
namespace {

template <class V>
FO_INLINE auto widen_value(V x) {
  if constexpr (Math<V>::kLanes == 1) {
    return Pack<double, 1>{{x}};
  } else {
    return Math<V>::widen(x);
  }
}

template <class V, int kBlock, bool kWhole>
struct Lanes {
  using Value = V;
  using Bits = typename Math<V>::Bits;
  using Widened = decltype(widen_value(V{}));
  using Wide = decltype(+Widened{}[0]);
  static constexpr int kValues = kBlock / Math<V>::kLanes;
  static constexpr int kWides = kBlock / Math<Wide>::kLanes;
  static constexpr int kTallies = kLine / Math<Wide>::kLanes;
  static constexpr int kScales = blocks_in(kBlock);
  static constexpr int kValuesPerScale = kValues / kScales;
  static constexpr int kRuns = 1, kRunAlignment = 1;
  static constexpr bool kHasWholeRuns = false;

  i64 first;
  int count;  // less than kBlock only if not kWhole

  FO_INLINE i64 first_of_run(int) const { return first; }
  FO_INLINE int length_of_run(int) const { return kWhole ? kBlock : count; }

  template <class T>
  FO_INLINE Pack<T, kValues> read(const void* array) const {
    constexpr i64 kSize = sizeof(T) / Math<V>::kLanes;
    const char* from = static_cast<const char*>(array) + first * kSize;
    Pack<T, kValues> pack{};
    if constexpr (kWhole) {
      FO_UNROLL
      for (int byte = 0; byte < kBlock * kSize; byte += 64) {
        __builtin_prefetch(from + kPrefetchAhead * kSize + byte);
      }
      FO_UNROLL
      for (int i = 0; i < kValues; ++i) __builtin_memcpy(&pack[i], from + i * sizeof(T), sizeof(T));
    } else {
      __builtin_memcpy(&pack, from, count * kSize);
    }
    return pack;
  }

  template <class T>
  FO_INLINE void write(void* array, const Pack<T, kValues>& pack) const {
    constexpr i64 kSize = sizeof(T) / Math<V>::kLanes;
    char* to = static_cast<char*>(array) + first * kSize;
    if constexpr (kWhole) {
      FO_UNROLL
      for (int i = 0; i < kValues; ++i) __builtin_memcpy(to + i * sizeof(T), &pack[i], sizeof(T));
    } else {
      __builtin_memcpy(to, &pack, count * kSize);
    }
  }

  FO_INLINE Pack<Bits, kValues> read_bytes(const void* array) const {
    const auto bytes = read<typename Narrow<V>::Bytes>(array);
    Pack<Bits, kValues> words;
    FO_UNROLL
    for (int i = 0; i < kValues; ++i) words[i] = Narrow<V>::extend_bytes(bytes[i]);
    return words;
  }

  FO_INLINE void write_bytes(void* array, const Pack<Bits, kValues>& words) const {
    Pack<typename Narrow<V>::Bytes, kValues> bytes;
    FO_UNROLL
    for (int i = 0; i < kValues; ++i) bytes[i] = Narrow<V>::truncate_to_bytes(words[i] >> 24);
    write(array, bytes);
  }

  FO_INLINE Pack<Bits, kValues> read_nibbles(const void* array) const {
    const u8* from = static_cast<const u8*>(array) + static_cast<u64>(first) / 2;
    Pack<Bits, kValues> codes;
    if constexpr (Math<V>::kLanes == 1) {
      for (int i = 0; i < kValues; ++i) codes[i] = from[i / 2] >> (first + i) % 2 * 4 & 15;
    } else {
      if constexpr (kWhole) __builtin_prefetch(from + kPrefetchAhead / 2);
      FO_UNROLL
      for (int i = 0; i < kValues; ++i) {
        codes[i] = Narrow<V>::read_nibbles(from + i * Math<V>::kLanes / 2);
      }
    }
    return without_padding(codes);
  }

  FO_INLINE void write_nibbles(void* array, const Pack<Bits, kValues>& padded) const {
    u8* to = static_cast<u8*>(array) + static_cast<u64>(first) / 2;
    const Pack<Bits, kValues> codes = without_padding(padded);
    if constexpr (Math<V>::kLanes == 1) {
      for (int i = 0; i < kValues; i += 2) to[i / 2] = codes[i] | codes[i + 1] << 4;
    } else {
      FO_UNROLL
      for (int i = 0; i < kValues; ++i) {
        Narrow<V>::write_nibbles(to + i * Math<V>::kLanes / 2, codes[i]);
      }
    }
  }

  // Lanes past the tensor's end become `filler`.
  FO_INLINE Pack<Wide, kWides> widen(const Pack<V, kValues>& values, double filler) const {
    constexpr int kParts = kWides / kValues, kLanes = Math<Wide>::kLanes;
    Pack<Wide, kWides> wide;
    FO_UNROLL
    for (int i = 0; i < kWides; ++i) wide[i] = widen_value(values[i / kParts])[i % kParts];
    if constexpr (!kWhole) {
      for (int i = count; i < kBlock; ++i) {
        Math<Wide>::set_lane(wide[i / kLanes], i % kLanes, filler);
      }
    }
    return wide;
  }

  FO_INLINE Pack<Bits, kValues> random(RandomStream stream, const IndexMap* map) const {
    i64 from = first;
    if (map) {
      const u64 element = stream.first_quad * 4 + first;
      stream.first_quad = 0;
      from = map->whole_index(element);
      if (from % 4 != 0 || !map->has_no_gap(element, kBlock)) {
        return bit_cast<Pack<Bits, kValues>>(scattered_words<kBlock>(stream, *map, element));
      }
    }
    return random_words<kValues>(stream, from);
  }

  FO_INLINE Pack<u32, kScales> block_max(const Pack<Bits, kScales>& most) const {
    static_assert(kBlock == kScales * kScaleBlock && (kWhole || kScales == 1));
    Pack<u32, kScales> maxima;
    FO_UNROLL
    for (int block = 0; block < kScales; ++block) maxima[block] = Math<V>::largest(most[block]);
    return maxima;
  }

  FO_INLINE Pack<u32, kScales> read_scales(const void* array) const {
    const u16* from = static_cast<const u16*>(array) + static_cast<u64>(first) / kScaleBlock;
    Pack<u32, kScales> scales;
    FO_UNROLL
    for (int block = 0; block < kScales; ++block) scales[block] = from[block];
    return scales;
  }

  FO_INLINE void write_scales(void* array, const Pack<u32, kScales>& scales) const {
    u16* to = static_cast<u16*>(array) + static_cast<u64>(first) / kScaleBlock;
    FO_UNROLL
    for (int block = 0; block < kScales; ++block) to[block] = static_cast<u16>(scales[block]);
  }

  FO_INLINE void raise(bool* flag) const { __atomic_store_n(flag, true, __ATOMIC_RELAXED); }

 private:
  FO_INLINE Pack<Bits, kValues> without_padding(const Pack<Bits, kValues>& words) const {
    if constexpr (kWhole) return words;
    Pack<Bits, kValues> kept{};
    __builtin_memcpy(&kept, &words, count * sizeof(u32));
    return kept;
  }
};

}  // namespace
}  // namespace fo::cpu
