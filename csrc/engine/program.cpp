#include "engine/program.h"

#include "passes/rule_pass.h"

namespace fo {

PassShape Stage::shape(std::optional<int> first_statistic) const {
  PassShape shape{};
  u16 used = reads;
  for (const Slot& slot : inputs) used |= role_of(slot);
  for (const Slot& slot : outputs) {
    used |= role_of(slot);
    if (slot.kind == Slot::kSum) shape.sums.push_back(slot);
  }
  for (int k = 0; first_statistic && k < kStatistics; ++k) {
    shape.sums.push_back(squares(Space::kTensor, *first_statistic + k));
  }
  shape.outline = outline_of(space, is_on_grid, used, writes, inputs.size(), outputs.size(),
                             first_statistic.has_value());
  return shape;
}

void Program::add(Stage stage) {
  stage.turn = static_cast<int>(exchanges.size());
  stage.follows_products = iterates;
  needs_frames |= stage.is_on_grid;
  u16 roles = stage.reads | stage.writes;
  for (const Slot& slot : stage.inputs) needs_frames |= slot.kind == Slot::kLength;
  for (const Slot& slot : stage.outputs) {
    roles |= role_of(slot);
    if (slot.kind == Slot::kStored) continue;
    int& count = (slot.kind == Slot::kSum ? sums : kept)[static_cast<int>(slot.space)];
    count = std::max(count, slot.index + 1);
  }
  buffers |= roles / buffer_role(0);
  stages.push_back(std::move(stage));
}

void Program::add(Exchange exchange) {
  exchanges.push_back(exchange);
  iterates |= exchange == Exchange::kMatrices;
}

std::vector<std::pair<Space, Slot>> Program::sums_before(int exchange) const {
  std::vector<std::pair<Space, Slot>> found;
  for (const Stage& stage : stages) {
    for (const Slot& slot : stage.outputs) {
      if (stage.turn == exchange && slot.kind == Slot::kSum) found.emplace_back(stage.space, slot);
    }
  }
  return found;
}

}  // namespace fo
