// The lists of tensors that travel by value with a launch. With no copy to wait for and no memory
// to keep alive, a launch can be captured in a CUDA graph.
#pragma once

#include "gpu/tuning.h"
#include "passes/grid.h"

namespace fo::gpu {

// The partial sums that make one result.
struct Span {
  i64 first_tile;
  i64 tiles;
  u32 tensor_index;
};

struct TensorTable {
  struct Head {
    u32 first_tile;
    u32 tensor_index;
  };

  // A head for each tensor, kept together for the search; then its size, its arrays, and on
  // the grid its Tiling.
  union Word {
    Head head;
    i64 size;
    void* array;
  };

  static constexpr int kWords = kTableBytes / sizeof(Word);
  static constexpr int kTilingWords = sizeof(Tiling) / sizeof(Word);

  // The words of a record after its size.
  static FO_INLINE constexpr int words_for(u32 arrays, bool is_on_grid) {
    return count_bits(arrays) + (is_on_grid ? kTilingWords : 0);
  }
  static constexpr int capacity(int words) { return kWords / (2 + words); }
  FO_INLINE int record(int tensor, int words) const { return count + tensor * (1 + words); }

  int count;
  Formats formats;
  i64 first_tile;    // among the tiles of all launches of the pass
  double* partials;  // for all those tiles
  Span* spans;       // for this launch's tensors; only for a norm
  Word words[kWords];
};

struct PrepareTable {
  // A tensor has one of the table's sets of options, but with its own bits in one of them. So a
  // learning rate for each tensor takes no more launches than one for all.
  struct Tensor {
    float* step;
    u32* id;
    float* averaged;
    u64 own_bits;
    u32 tensor_index;
    u16 options;
    u16 own_option;
  };

  int count;
  Formats formats;
  Tensor tensors[kPrepareTensors];
  Options options[kPrepareOptions];
};

template <class Item>
struct ItemTable {
  static constexpr int kCapacity = kTableBytes / sizeof(Item);

  int count;
  Item items[kCapacity];
};

// A FoldJob, as the blocks of a launch share it. Each result has `slices` threads.
struct FoldItem {
  FoldJob job;
  u32 first_block;
  int slices;
};

}  // namespace fo::gpu
