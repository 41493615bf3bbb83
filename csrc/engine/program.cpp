#include "engine/program.h"

#include "passes/sweep.h"

namespace fo {

void Program::add_sweep(int pass, int turn, Space space, bool is_on_grid, u16 reads, u16 writes,
                        const std::vector<Slot>& outputs, int states) {
  SweepKind kind{space, is_on_grid, {}, {}};
  for (const Slot& slot : outputs) {
    has_sides = true;
    if (slot.kind == Slot::kStored) continue;
    int& count = (slot.kind == Slot::kSum ? sums : kept)[static_cast<int>(slot.space)];
    count = std::max(count, slot.index + 1);
    if (slot.kind == Slot::kSum) kind.sums.push_back(slot);
  }
  kind.outline = sweep_outline(states, reads, writes, is_on_grid ? 0 : kind.sums.size());
  const u16 averages = writes & kWeights ? kAverages : 0;
  stages.push_back(
      {Stage::kSweep, pass, u16(reads | averages), u16(writes | averages), turn, kind});
}

}  // namespace fo
