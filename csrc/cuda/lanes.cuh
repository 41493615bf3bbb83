// A GPU thread's lanes (see rules/storage.h): chunks of consecutive elements, a block's width
// apart.
#pragma once

#include "cuda/tuning.h"
#include "rules/storage.h"

namespace fo::cuda {

template <class T>
struct alignas(sizeof(T) * kChunk > 16 ? 16 : sizeof(T) * kChunk) Chunk {
  T items[kChunk];
};

// kPlain promises a whole tile and 16-byte aligned arrays, which leaves no branch between loads.
// Otherwise each array decides for itself, so a misaligned gradient does not slow the state down.
template <class Real, int kChunkCount, bool kPlain>
struct Lanes {
  using Value = Real;
  using Wide = double;
  static constexpr int kValues = kChunk * kChunkCount;
  static constexpr int kWides = kValues;
  static constexpr int kTallies = 1;

  i64 first;
  int count;  // elements from `first` to the end of the tile; may be negative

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

  // Lanes past the tensor's end become `filler`.
  FO_INLINE Pack<double, kWides> widen(const Pack<Real, kValues>& values, double filler) const {
    Pack<double, kWides> wide;
    FO_UNROLL
    for (int i = 0; i < kWides; ++i) wide[i] = has(i) ? values[i] : filler;
    return wide;
  }

  FO_INLINE void raise(bool* flag) const { *flag = true; }

 private:
  static FO_INLINE constexpr int offset(int lane) {
    return lane / kChunk * (kThreads * kChunk) + lane % kChunk;
  }

  FO_INLINE bool has(int lane) const { return kPlain || offset(lane) < count; }

  template <class T>
  FO_INLINE bool is_whole(const T* address, int lane) const {
    return kPlain ||
           (has(lane + kChunk - 1) && reinterpret_cast<u64>(address) % alignof(Chunk<T>) == 0);
  }

  template <class T>
  static FO_INLINE T* global(const void* array) {
#if defined(__CUDA_ARCH__)
    __builtin_assume(__isGlobal(array));
#endif
    return static_cast<T*>(const_cast<void*>(array));
  }
};

}  // namespace fo::cuda
