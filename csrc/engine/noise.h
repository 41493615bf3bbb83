// Adding noise to a worklist's outputs, which is drawn a chunk at a time.
#pragma once

#include "backend/chunks.h"
#include "engine/worklist.h"
#include "vendor/libraries.h"

namespace fo {

// As with Executor, construction allocates and run() writes.
class NoiseAdder {
 public:
  NoiseAdder(Worklist& work, Number deviation, NormalSource source);
  void run();

 private:
  struct Tensor {
    Formats formats;
    void* values;
  };

  Backend& backend_;
  Number deviation_;
  NormalSource source_;
  std::vector<Tensor> tensors_;
  std::vector<Chunk> chunks_;
  u8* noise_;
};

}  // namespace fo
