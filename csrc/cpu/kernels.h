// What each instruction set's object file exports.
#pragma once

#include "cpu/tile.h"
#include "passes/catalog.h"

namespace fo::cpu {

// Indexed by pass, then by variant.
using KernelTable = Pack<Pack<Entry, kMaxVariants>, kPasses>;

extern const KernelTable kernels_scalar, kernels_avx2, kernels_avx512, kernels_neon;

}  // namespace fo::cpu
