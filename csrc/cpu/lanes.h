// The CPU's lanes (see rules/storage.h): one block of consecutive elements.
#pragma once

#include "cpu/tuning.h"
#include "cpu/vector.h"
#include "rules/storage.h"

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

template <class V, bool kWhole>
struct Lanes {
  using Value = V;
  using Widened = decltype(widen_value(V{}));
  using Wide = decltype(+Widened{}[0]);
  static constexpr int kValues = kBlock / Math<V>::kLanes;
  static constexpr int kWides = kBlock / Math<Wide>::kLanes;
  static constexpr int kTallies = kWides;

  i64 first;
  int count;  // less than kBlock only if not kWhole

  template <class T>
  FO_INLINE Pack<T, kValues> read(const void* array) const {
    constexpr i64 kSize = sizeof(T) / Math<V>::kLanes;
    const char* from = static_cast<const char*>(array) + first * kSize;
    Pack<T, kValues> pack{};
    if constexpr (kWhole) {
      if constexpr (kPrefetchAhead > 0) __builtin_prefetch(from + kPrefetchAhead * kSize);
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

  FO_INLINE void raise(bool* flag) const { __atomic_store_n(flag, true, __ATOMIC_RELAXED); }
};

}  // namespace
}  // namespace fo::cpu
