#include "engine/pipeline.h"

#include <cstring>
#include <deque>
#include <utility>

#include "engine/phases.h"

namespace fo {
namespace {

bool travels(int array, Route route) {
  return (array <= kOutput) == (route == Route::kHostStateCpuUpdate);
}

TransferSize cargo_of(const Operands& tensor, Formats formats, Route route) {
  TransferSize cargo{tensor.size, 0};
  for (int k = 0; k < kMaxArrays; ++k) {
    if (tensor.arrays[k] && travels(k, route))
      cargo.granule_bytes += bytes_of(k, formats, kGranule);
  }
  return cargo;
}

}  // namespace

i64 Pipeline::cargo_bytes(const Worklist& work) {
  i64 bytes = 0;
  for (const auto& [rule, batch] : work.entries) {
    for (const Operands& tensor : batch.tensors) {
      bytes += granules_in(tensor.size) * cargo_of(tensor, batch.formats, work.route).granule_bytes;
    }
  }
  return bytes;
}

Pipeline::Pipeline(Worklist& work, const GradientScaling& scaling, Ring ring,
                   std::unique_ptr<Backend> cpu)
    : work_(work), ring_(ring), cpu_(std::move(cpu)) {
  std::vector<TransferSize> cargo;
  for (const Worklist::Entry& entry : work.entries) {
    for (const Operands& tensor : entry.batch.tensors) {
      if (tensor.size == 0) continue;
      tensors_.push_back({&entry, &tensor});
      cargo.push_back(cargo_of(tensor, entry.batch.formats, work.route));
    }
  }
  chunks_ = plan_chunks(cargo, ring.bytes / kRingBuffers);
  for (const Chunk& chunk : chunks_) pieces_ += chunk.size();
  of_tensors_ = {scaling, cpu_->workspace(work.origins.size() * kScalarsBytes), kScalarsBytes,
                 nullptr};
  of_pieces_ = {scaling, cpu_->workspace(pieces_ * kScalarsBytes), kScalarsBytes, nullptr};
  if (work.route == Route::kHostStateGpuUpdate && pieces_ > 0) {
    slots_on_gpu_ = work.backend->workspace(pieces_ * kScalarsBytes);
  }
}

void Pipeline::run() {
  if (!prepare()) return;
  std::vector<Copy> first_copies;
  if (slots_on_gpu_) {
    first_copies.push_back({slots_on_gpu_, of_pieces_.slots, pieces_ * kScalarsBytes});
    of_pieces_.slots = slots_on_gpu_;
  }

  link_->open();
  const std::unique_ptr<TransferQueue, void (*)(TransferQueue*)> closer(
      link_.get(), [](TransferQueue* l) { l->close(); });
  std::deque<Stage> stages;
  auto next = chunks_.begin();
  const auto await_next = [&] {
    while (next != chunks_.end() && stages.size() < kRingBuffers) {
      stages.push_back(fetch(*next++, std::exchange(first_copies, {})));
    }
    if (!stages.empty()) link_->await(stages.front().slot);
  };
  Backend& backend = work_.route == Route::kHostStateCpuUpdate ? *cpu_ : link_->gpu();
  await_next();  // the only long wait: it includes the making of the gradients
  backend.in_quick_succession([&] {
    for (; !stages.empty(); stages.pop_front(), await_next()) {
      backend.run(update_jobs(stages.front().entries), &of_pieces_);
      link_->send_back(stages.front().slot, stages.front().returns);
    }
  });
}

// Gives each piece its tensor's scalars, and its own place in the random stream. False if the step
// is skipped, or has no elements.
bool Pipeline::prepare() {
  cpu_->prepare(prepare_jobs(work_.entries), &of_tensors_, work_.options);
  u32 index = 0;
  for (const Chunk& chunk : chunks_) {
    for (const Piece& piece : chunk) {
      ScalarsHead& slot = ScalarsHead::at(of_pieces_, index++);
      std::memcpy(static_cast<void*>(&slot),
                  &ScalarsHead::at(of_tensors_, tensors_[piece.tensor].operands->slot),
                  kScalarsBytes);
      slot.stream.first_quad = static_cast<u64>(piece.begin) / 4;
    }
  }
  return index > 0 && !ScalarsHead::at(of_pieces_, 0).idle;
}

Pipeline::Stage Pipeline::fetch(const Chunk& chunk, std::vector<Copy> copies) {
  Stage stage{link_->next_buffer(), {}, {}};
  const Worklist::Entry* latest = nullptr;
  for (const Piece& piece : chunk) {
    const auto [entry, whole] = tensors_[piece.tensor];
    const Formats formats = entry->batch.formats;
    Operands part{{}, piece.size, next_piece_++, 0, nullptr, nullptr};
    u8* staged = ring_.memory + stage.slot * (ring_.bytes / kRingBuffers) + piece.offset;
    for (int k = 0; k < kMaxArrays; ++k) {
      if (!whole->arrays[k]) continue;
      u8* at_home = static_cast<u8*>(whole->arrays[k]) + bytes_of(k, formats, piece.begin);
      part.arrays[k] = travels(k, work_.route) ? staged : at_home;
      if (!travels(k, work_.route)) continue;
      const std::size_t bytes = bytes_of(k, formats, piece.size);
      copies.push_back({staged, at_home, bytes});
      if (k != kInput) stage.returns.push_back({at_home, staged, bytes});
      staged += granules_in(piece.size) * bytes_of(k, formats, kGranule);
    }
    if (std::exchange(latest, entry) != entry)
      stage.entries.push_back({entry->rule, {formats, {}}});
    stage.entries.back().batch.tensors.push_back(part);
  }
  link_->fetch(stage.slot, copies);
  return stage;
}

}  // namespace fo
