// What the driver calls.
#pragma once

#include "passes/prepare.h"

namespace fo::cpu {

struct Tile {
  const Operands* tensor;
  Formats formats;
  i64 begin;
  i64 end;
  double* sums;  // where the tile's own sums go
};

using TileKernel = void (*)(const void* args, const Tile& tile);
using Prepare = void (*)(const StepArgs&, const Options&, Formats, const Counters&);

}  // namespace fo::cpu
