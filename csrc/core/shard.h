// Where the elements of one rank's shard stand in the whole tensor, both counted in memory order.
#pragma once

#include "core/portable.h"

namespace fo {

struct alignas(16) IndexMap {
  static constexpr int kLevels = 3;

  // After every `run` elements of the shard come `skip` that other ranks hold. Each run is a
  // multiple of the one before. A level that is not needed is all zero.
  struct Level {
    u64 run, skip;
  };

  u64 first;
  Level levels[kLevels];

  FO_INLINE u64 whole_index(u64 element) const {
    u64 index = first + element;
    for (int k = 0; k < kLevels && levels[k].run; ++k) {
      index += element / levels[k].run * levels[k].skip;
    }
    return index;
  }

  // Whether `count` elements from `element` are consecutive in the whole tensor too.
  FO_INLINE bool has_no_gap(u64 element, u64 count) const {
    return !levels[0].run || element % levels[0].run + count <= levels[0].run;
  }

  // Random words come four at a time. A shard that is one run, and starts at such a quad, needs
  // only an offset into its stream. Any other is called scattered, and needs this map.
  FO_INLINE bool is_scattered() const { return levels[0].run || first % 4 != 0; }
};

}  // namespace fo
