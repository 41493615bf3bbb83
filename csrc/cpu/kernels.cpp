// Every pass over one tile. Compiled once per instruction set, with FO_KERNELS naming the table.
//
// The table must stay this file's only external symbol: the linker could pick any other for code
// that runs on an older CPU. So no containers, exceptions or dynamic initialisers here.
#include "cpu/kernels.h"

#include "cpu/run_grid.h"

namespace fo::cpu {
namespace {

// Scalar code gains little from a kernel for each format, and takes the longest to compile. So
// there a pass uses the kernel that takes any format, if it has one.
template <class Variant, class... All>
constexpr auto built_as(List<All...>) {
#if defined(FO_ISA_scalar)
  using Any = AnyFormats<typename Variant::Real, true>;
  return Choose<(kSame<Any, All> || ...), Any, Variant>{};
#else
  return Variant{};
#endif
}

template <class Pass, class... Variant>
constexpr Pack<Entry, kMaxVariants> variants_of(List<Variant...>) {
  return {{entry_of<Pass, decltype(built_as<Variant>(List<Variant...>{}))>()...}};
}

template <class... Pass>
constexpr KernelTable table_of(List<Pass...>) {
  return {{variants_of<Pass>(typename Pass::Variants{})...}};
}

}  // namespace

const KernelTable FO_KERNELS = table_of(Passes{});

}  // namespace fo::cpu
