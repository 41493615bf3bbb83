// What each instruction set's object file exports.
#pragma once

#include "rules/catalog.h"

namespace fo::cpu {

struct Tile {
  const Operands* tensor;
  Formats formats;
  i64 begin;
  i64 end;
  double* sums;  // where the tile's own sums go
};

using TileKernel = void (*)(const void* args, const Tile& tile);

// Indexed by pass, then by variant.
using KernelTable = Pack<Pack<TileKernel, kMaxVariants>, kPasses>;

extern const KernelTable kernels_scalar, kernels_avx2, kernels_avx512, kernels_neon;

}  // namespace fo::cpu
