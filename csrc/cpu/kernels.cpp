// Every pass over one tile. Compiled once per instruction set, with FO_KERNELS naming the table.
//
// The table must stay this file's only external symbol: the linker could pick any other for code
// that runs on an older CPU. So no containers, exceptions or dynamic initialisers here.
#include "cpu/kernels.h"

#include "cpu/run_tile.h"

namespace fo::cpu {
namespace {

template <class Pass, class... Variant>
constexpr Pack<TileKernel, kMaxVariants> variants_of(List<Variant...>) {
  return {{run_tile<Pass, Variant>...}};
}

template <class... Pass>
constexpr KernelTable table_of(List<Pass...>) {
  return {{variants_of<Pass>(typename Pass::Variants{})...}};
}

}  // namespace

const KernelTable FO_KERNELS = table_of(Passes{});

}  // namespace fo::cpu
