#include "engine/overlap.h"

#include <algorithm>
#include <atomic>

namespace fo {
namespace {

struct Region {
  u64 begin;
  u64 end;
  u32 origin;
  bool written;
};

template <class Visit>
void for_each_region(const Worklist& work, bool with_inputs, Visit visit) {
  for (const Worklist::Entry& entry : work.entries) {
    const Formats formats = entry.batch.formats;
    for (const Operands& tensor : entry.batch.tensors) {
      const auto region = [&](const void* array, i64 bytes, bool written) {
        const u64 begin = reinterpret_cast<u64>(array);
        if (array && bytes > 0)
          visit(Region{begin, begin + bytes, work.origins[tensor.tensor_index], written});
      };
      const bool in_place = tensor.arrays[kInput] == tensor.arrays[kOutput] &&
                            size_of(formats.input) == size_of(formats.output);
      for (const Array& array : entry.batch.arrays) {
        const bool is_input = array.role == kGradient;
        if (is_input && (!with_inputs || in_place)) continue;
        // Of a side space's state only the start is compared, which shows a tensor that is shared.
        const i64 bytes =
            array.extent == Extent::kSide ? tensor.size > 0 : array.bytes_for(tensor.size);
        region(tensor.arrays[array.position], bytes, !is_input);
      }
      region(tensor.step, sizeof(float), true);
    }
  }
}

u64 mix(u64 hash, u64 word) {
  hash = (hash ^ word) * 0x9e3779b97f4a7c15;
  return hash ^ (hash >> 29);
}

// Sorting would cost a fifth of a step's host time, and one step's regions are the next one's.
constexpr int kRemembered = 256;
std::atomic<u64> g_disjoint_fingerprints[kRemembered];

}  // namespace

std::optional<std::pair<u32, u32>> find_overlap(const std::deque<Worklist>& worklists,
                                                bool with_inputs) {
  u64 fingerprint = 1;
  for (const Worklist& work : worklists) {
    for_each_region(work, with_inputs, [&](const Region& region) {
      fingerprint += mix(mix(0, region.begin), 2 * region.end + region.written);
    });
  }
  std::atomic<u64>& remembered = g_disjoint_fingerprints[fingerprint % kRemembered];
  if (remembered.load(std::memory_order_relaxed) == fingerprint) return std::nullopt;

  std::vector<Region> regions;
  for (const Worklist& work : worklists) {
    for_each_region(work, with_inputs, [&](const Region& region) { regions.push_back(region); });
  }
  std::sort(regions.begin(), regions.end(),
            [](const Region& a, const Region& b) { return a.begin < b.begin; });
  Region furthest{}, furthest_written{};
  for (const Region& region : regions) {
    const Region& rival = region.written ? furthest : furthest_written;
    if (region.begin < rival.end) return std::minmax(rival.origin, region.origin);
    if (region.end > furthest.end) furthest = region;
    if (region.written) furthest_written = region;
  }
  remembered.store(fingerprint, std::memory_order_relaxed);
  return std::nullopt;
}

}  // namespace fo
