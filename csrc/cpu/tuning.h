// The CPU backend's constants.
#pragma once

#include "core/portable.h"

namespace fo::cpu {

// Elements handled at once, unless narrow state needs more: a cache line of floats. A norm has this
// many running sums on every instruction set, so that they all add it up in the same order.
inline constexpr int kLine = 16;

// Narrow state is rounded at random, by long chains of instructions that each wait for the last.
// Working on this many vectors at once overlaps those chains.
inline constexpr int kVectorsForNarrowState = 4;

// Elements in a tile, the unit of partial sums. Fixed, so that no sum depends on the thread count.
inline constexpr i64 kTile = 16384;

// On the grid, a unit has at most this many columns, so that their sums stay in a cache. It has
// this many rows, or more if those would not fill a tile.
inline constexpr int kStrip = 4096, kBand = 64;
// Each column of a transposed matrix is in cache lines of its own, so its units have fewer.
inline constexpr int kTransposedStrip = 32;

// The most tiles that a thread claims at once.
inline constexpr i64 kMaxTilesPerClaim = 16;

// With fewer elements than this, waking the other threads costs more than it saves.
inline constexpr i64 kParallelElements = 65536;

// How many elements ahead each array is prefetched. On 16 Xeon cores Adam is 13% slower with none,
// and much the same from 256 to 1024.
inline constexpr i64 kPrefetchAhead = 512;

}  // namespace fo::cpu
