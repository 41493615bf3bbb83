// What the driver calls.
#pragma once

#include "passes/grid.h"

namespace fo::cpu {

struct Tile {
  const Operands* tensor;
  Formats formats;
  i64 begin;
  i64 end;
  double* sums;  // where the tile's own sums go
};

// For a pass on the grid.
struct GridTile {
  const Operands* tensor;
  Formats formats;
  const Tiling* tiling;
  i64 index;         // among the tensor's tiles
  double* partials;  // of the launch
};

// A pass has one of the two.
struct Entry {
  void (*in_order)(const void* args, const Tile& tile);
  void (*on_grid)(const StepArgs& args, const GridTile& tile);
};

using Prepare = void (*)(const StepArgs&, const Options&, Formats, const Counters&);

}  // namespace fo::cpu
