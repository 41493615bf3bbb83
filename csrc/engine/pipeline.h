// The update of GPU parameters whose state is on the host, a chunk at a time: while one chunk is
// computed, the next ones arrive and the one before goes back.
#pragma once

#include "backend/chunks.h"
#include "engine/worklist.h"
#include "passes/prepare.h"

namespace fo {

struct Ring {
  u8* memory;
  i64 bytes;
};

// As with Updater, construction allocates and run() writes.
class Pipeline {
 public:
  // How much would travel, to size the ring by.
  static i64 cargo_bytes(const Worklist& work);

  // The guard's numbers and results are on the host. `cpu` advances the counts on either route.
  Pipeline(Worklist& work, const GradientScaling& scaling, Ring ring, std::unique_ptr<Backend> cpu);

  // The link is made after the pipeline, so that its copies wait for the last user of that memory.
  void connect(std::unique_ptr<TransferQueue> link) { link_ = std::move(link); }

  // May be called on any thread. Returns once the last copy has been started.
  void run();
  void wait() { link_->wait(); }

 private:
  struct Tensor {
    const Worklist::Entry* entry;
    const Operands* operands;
  };

  // A chunk that has a slot of the ring.
  struct Stage {
    int slot;
    std::vector<Worklist::Entry> entries;  // the pieces, as tensors of their own
    std::vector<Copy> returns;
  };

  bool prepare();
  Stage fetch(const Chunk& chunk, std::vector<Copy> copies);

  Worklist& work_;
  Ring ring_;
  std::unique_ptr<Backend> cpu_;
  std::vector<Tensor> tensors_;
  std::vector<Chunk> chunks_;
  std::size_t pieces_ = 0;
  u32 next_piece_ = 0;
  StepArgs of_tensors_, of_pieces_;
  void* slots_on_gpu_ = nullptr;
  std::unique_ptr<TransferQueue> link_;
};

}  // namespace fo
