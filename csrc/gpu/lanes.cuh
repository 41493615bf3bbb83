// A GPU thread's lanes (see formats/storage.h): chunks of consecutive elements, a block's width
// apart.
#pragma once

#include "formats/storage.h"
#include "gpu/tuning.h"
#include "vendor/threads.cuh"

namespace fo::gpu {

// kPlain promises a whole tile, 16-byte aligned arrays, and for a pass with inputs chunks that lie
// in one row, which leaves no branch between loads. Otherwise each array decides for itself, so a
// misaligned gradient does not slow the state down.
template <class Real, int kChunk, int kChunkCount, bool kPlain>
struct Lanes {
  using Value = Real;
  using Bits = u32;
  using Wide = double;
  static constexpr int kValues = kChunk * kChunkCount;
  static constexpr int kWides = kValues;
  static constexpr int kTallies = 1;
  static constexpr int kScales = kChunkCount;
  static constexpr int kValuesPerScale = kChunk;
  static constexpr int kRuns = kChunkCount, kRunAlignment = 4;
  static constexpr bool kHasWholeRuns = kPlain;

  template <class T>
  struct alignas(sizeof(T) * kChunk > 16 ? 16 : sizeof(T) * kChunk) Chunk {
    T items[kChunk];
  };

  struct alignas(kChunk) PackedBytes {
    u32 items[kChunk / 4];
  };

  using PackedNibbles = Choose<kChunk == 8, u32, u16>;

  i64 first;
  int count;  // elements from `first` to the end of the tile; may be negative

  FO_INLINE i64 first_of_run(int run) const { return first + offset(run * kChunk); }
  FO_INLINE int length_of_run(int run) const {
    return has((run + 1) * kChunk - 1) ? kChunk : count - offset(run * kChunk);
  }

  template <class T>
  FO_INLINE void prefetch(const void* array) const {
    FO_UNROLL
    for (int i = 0; i < kValues; i += kChunk) {
      if (has(i)) vendor::prefetch(array, (first + offset(i)) * sizeof(T));
    }
  }

  template <class T>
  FO_INLINE Pack<T, kValues> read(const void* array) const {
    const T* from = global<T>(array) + first;
    Pack<T, kValues> pack;
    FO_UNROLL
    for (int i = 0; i < kValues; i += kChunk) {
      Chunk<T> chunk;
      if (is_whole(from, i)) {
        chunk = *reinterpret_cast<const Chunk<T>*>(from + offset(i));
      } else {
        FO_UNROLL
        for (int j = 0; j < kChunk; ++j) chunk.items[j] = has(i + j) ? from[offset(i + j)] : T{};
      }
      FO_UNROLL
      for (int j = 0; j < kChunk; ++j) pack[i + j] = chunk.items[j];
    }
    return pack;
  }

  template <class T>
  FO_INLINE void write(void* array, const Pack<T, kValues>& pack) const {
    T* to = global<T>(array) + first;
    FO_UNROLL
    for (int i = 0; i < kValues; i += kChunk) {
      if (is_whole(to, i)) {
        Chunk<T> chunk;
        FO_UNROLL
        for (int j = 0; j < kChunk; ++j) chunk.items[j] = pack[i + j];
        *reinterpret_cast<Chunk<T>*>(to + offset(i)) = chunk;
      } else {
        FO_UNROLL
        for (int j = i; j < i + kChunk; ++j) {
          if (has(j)) to[offset(j)] = pack[j];
        }
      }
    }
  }

  // Four to a word: given single bytes, the compiler spends a tenth of its integer work on masks.
  FO_INLINE Pack<u32, kValues> read_bytes(const void* array) const {
    const u8* from = global<u8>(array) + first;
    Pack<u32, kValues> bytes;
    FO_UNROLL
    for (int i = 0; i < kValues; i += kChunk) {
      if (is_whole(from, i)) {
        const auto words = *reinterpret_cast<const PackedBytes*>(from + offset(i));
        FO_UNROLL
        for (int j = 0; j < kChunk; ++j) bytes[i + j] = vendor::byte_of(words.items[j / 4], j % 4);
      } else {
        FO_UNROLL
        for (int j = i; j < i + kChunk; ++j) bytes[j] = has(j) ? from[offset(j)] : 0;
      }
    }
    return bytes;
  }

  FO_INLINE void write_bytes(void* array, const Pack<u32, kValues>& bytes) const {
    u8* to = global<u8>(array) + first;
    FO_UNROLL
    for (int i = 0; i < kValues; i += kChunk) {
      if (is_whole(to, i)) {
        PackedBytes words;
        FO_UNROLL
        for (int j = i; j < i + kChunk; j += 4) {
          words.items[(j - i) / 4] =
              vendor::word_of(bytes[j], bytes[j + 1], bytes[j + 2], bytes[j + 3]);
        }
        *reinterpret_cast<PackedBytes*>(to + offset(i)) = words;
      } else {
        FO_UNROLL
        for (int j = i; j < i + kChunk; ++j) {
          if (has(j)) to[offset(j)] = static_cast<u8>(bytes[j] >> 24);
        }
      }
    }
  }

  FO_INLINE Pack<u32, kValues> read_nibbles(const void* array) const {
    static_assert(sizeof(PackedNibbles) * 2 == kChunk);
    const u8* from = global<u8>(array) + static_cast<u64>(first) / 2;
    Pack<u32, kValues> codes;
    FO_UNROLL
    for (int i = 0; i < kValues; i += kChunk) {
      const u32 word = kPlain ? *reinterpret_cast<const PackedNibbles*>(from + offset(i) / 2) : 0;
      FO_UNROLL
      for (int j = i; j < i + kChunk; ++j) {
        const u32 shifted = kPlain   ? word >> 4 * (j - i)
                            : has(j) ? from[offset(j) / 2] >> j % 2 * 4
                                     : 0;
        codes[j] = shifted & 15;
      }
    }
    return codes;
  }

  FO_INLINE void write_nibbles(void* array, const Pack<u32, kValues>& codes) const {
    u8* to = global<u8>(array) + static_cast<u64>(first) / 2;
    FO_UNROLL
    for (int i = 0; i < kValues; i += kChunk) {
      u32 word = 0;
      FO_UNROLL
      for (int j = 0; j < kChunk; ++j) word += (has(i + j) ? codes[i + j] : 0) << 4 * j;
      if (kPlain) {
        *reinterpret_cast<PackedNibbles*>(to + offset(i) / 2) = static_cast<PackedNibbles>(word);
      } else if (offset(i) - first % kScaleBlock < count) {  // the chunk's block exists
        FO_UNROLL
        for (int j = 0; j < kChunk / 2; ++j) to[offset(i) / 2 + j] = static_cast<u8>(word >> 8 * j);
      }
    }
  }

  // Lanes past the tensor's end become `filler`.
  FO_INLINE Pack<double, kWides> widen(const Pack<Real, kValues>& values, double filler) const {
    Pack<double, kWides> wide;
    FO_UNROLL
    for (int i = 0; i < kWides; ++i) wide[i] = has(i) ? values[i] : filler;
    return wide;
  }

  FO_INLINE Pack<u32, kValues> random(const RandomStream& stream, const IndexMap* map) const {
    if (map) return scattered_random(stream, *map);
    Pack<u32, kValues> words;
    FO_UNROLL
    for (int i = 0; i < kValues; i += 4) {
      const Pack<u32, 4> quad = Philox::words(stream, static_cast<u64>(first + offset(i)) / 4);
      FO_UNROLL
      for (int j = 0; j < 4; ++j) words[i + j] = quad[j];
    }
    return words;
  }

  // The whole warp must call this.
  FO_INLINE Pack<u32, kScales> block_max(Pack<u32, kScales> most) const {
    static_assert(kScaleBlock / kChunk <= kWarp);
    FO_UNROLL
    for (int distance = kScaleBlock / kChunk / 2; distance > 0; distance /= 2) {
      FO_UNROLL
      for (u32& x : most.items) x = maximum(x, vendor::shuffle_xor(x, distance));
    }
    return most;
  }

  FO_INLINE Pack<u32, kScales> read_scales(const void* array) const {
    Pack<u32, kScales> scales;
    FO_UNROLL
    for (int i = 0; i < kScales; ++i) scales[i] = has(i * kChunk) ? *scale_of(array, i) : 0;
    return scales;
  }

  FO_INLINE void write_scales(void* array, const Pack<u32, kScales>& scales) const {
    FO_UNROLL
    for (int i = 0; i < kScales; ++i) {
      if (has(i * kChunk) && first % kScaleBlock == 0) *scale_of(array, i) = scales[i];
    }
  }

  FO_INLINE void raise(bool* flag) const { *flag = true; }

 private:
  static FO_INLINE constexpr int offset(int lane) {
    return lane / kChunk * (kThreads * kChunk) + lane % kChunk;
  }

  // The loop stays rolled, so that this path adds little code and few registers to a kernel.
  FO_INLINE Pack<u32, kValues> scattered_random(RandomStream stream, const IndexMap& map) const {
    const u64 start = stream.first_quad * 4 + first;
    stream.first_quad = 0;
    Pack<u32, kValues> words{};
#pragma unroll 1
    for (int i = 0; i < kValues;) {
      const u64 element = start + offset(i), index = map.whole_index(element);
      const Pack<u32, 4> quad = Philox::words(stream, index / 4);
      const bool is_quad = i % 4 == 0 && index % 4 == 0 && map.has_no_gap(element, 4);
      FO_UNROLL
      for (int j = 0; j < kValues; ++j) {
        if (j >= i) words[j] = is_quad ? quad[j % 4] : word_at(quad, index);
      }
      i += is_quad ? 4 : 1;
    }
    return words;
  }

  FO_INLINE u16* scale_of(const void* array, int chunk) const {
    return global<u16>(array) + static_cast<u64>(first) / kScaleBlock +
           offset(chunk * kChunk) / kScaleBlock;
  }

  FO_INLINE bool has(int lane) const { return kPlain || offset(lane) < count; }

  template <class T>
  FO_INLINE bool is_whole(const T* address, int lane) const {
    return kPlain ||
           (has(lane + kChunk - 1) && reinterpret_cast<u64>(address) % alignof(Chunk<T>) == 0);
  }

  template <class T>
  static FO_INLINE T* global(const void* array) {
    vendor::assume_global(array);
    return static_cast<T*>(const_cast<void*>(array));
  }
};

}  // namespace fo::gpu
