// Choosing an instruction set at run time.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace fo::cpu {

struct Isa {
  std::string name;
  const KernelTable* kernels;
  std::string flags;  // the compiler's
  bool supported;     // by this CPU and operating system
};

// Those compiled in, slowest first.
const std::vector<Isa>& built_isas();

// The one that FUSED_OPTIM_CPU_ISA names, or else the fastest supported. Throws if the variable
// names one that cannot run here.
const Isa& active_isa();

}  // namespace fo::cpu
