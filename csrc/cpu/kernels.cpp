// Every pass over one tile. Compiled once per instruction set, with FO_KERNELS naming the table.
//
// The table must stay this file's only external symbol: the linker could pick any other for code
// that runs on an older CPU. So no containers, exceptions or dynamic initialisers here.
#include "cpu/kernels.h"

#include "cpu/lanes.h"

namespace fo::cpu {
namespace {

template <class Real>
struct ValueOf {
  using Type = Real;
};
template <>
struct ValueOf<float> {
  using Type = Floats;
};

template <class Pass, class Variant>
void run_tile(const void* erased_args, const Tile& tile) {
  using Real = typename Variant::Real;
  constexpr int kBlock = Variant::kMayHaveScales ? kScaleBlock : kLine;
  using Whole = Lanes<typename ValueOf<Real>::Type, kBlock, true>;
  using Tail = Lanes<typename ValueOf<Real>::Type, kBlock, false>;

  // Local copies, which the compiler knows that no store to an array can change.
  const auto& args = *static_cast<const typename Pass::Args*>(erased_args);
  const auto constants = Pass::template begin<Real>(args, tile.tensor->slot);
  const Formats formats = Variant::formats(tile.formats);
  const Operands tensor = *tile.tensor;
  const i64 end = tile.end;

  Tallies<Pass, Whole> tallies(args);
  if (!constants.idle) {
    i64 first = tile.begin;
    for (; first + kBlock <= end; first += kBlock) {
      Pass::template run<Variant>(Whole{first, kBlock}, constants, formats, tensor.arrays,
                                  tallies.of);
    }
    if (first < end) {
      const Tail tail{first, static_cast<int>(end - first)};
      Pass::template run<Variant>(tail, constants, formats, tensor.arrays, tallies.of);
    }
  }
  if constexpr (Pass::kSums > 0) {
    for (int sum = 0; sum < Pass::kSums; ++sum) tile.sums[sum] = tallies.total(args, sum);
  }
}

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
