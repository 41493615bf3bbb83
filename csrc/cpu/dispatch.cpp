#include "cpu/dispatch.h"

#include <cstdlib>
#include <stdexcept>

#if defined(FO_FLAGS_avx2)
#include <cpuid.h>
#endif

namespace fo::cpu {
namespace {

#if defined(FO_FLAGS_avx2)
bool has_avx2() {
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
#endif

#if defined(FO_FLAGS_avx512)
bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

}  // namespace

const std::vector<Isa>& built_isas() {
  static const std::vector<Isa> isas = {
      {"scalar", &kernels_scalar, FO_FLAGS_scalar, true},
#if defined(FO_FLAGS_avx2)
      {"avx2", &kernels_avx2, FO_FLAGS_avx2, has_avx2()},
#endif
#if defined(FO_FLAGS_avx512)
      {"avx512", &kernels_avx512, FO_FLAGS_avx512, has_avx512()},
#endif
#if defined(FO_FLAGS_neon)
      {"neon", &kernels_neon, FO_FLAGS_neon, true},
#endif
  };
  return isas;
}

const Isa& active_isa() {
  const char* wanted = std::getenv("FUSED_OPTIM_CPU_ISA");
  const Isa* chosen = nullptr;
  for (const Isa& isa : built_isas()) {
    if (isa.supported && (!wanted || !*wanted || isa.name == wanted)) chosen = &isa;
  }
  if (chosen) return *chosen;

  std::string usable;
  for (const Isa& isa : built_isas()) {
    if (isa.supported) usable += (usable.empty() ? "" : ", ") + isa.name;
  }
  throw std::runtime_error(std::string("FUSED_OPTIM_CPU_ISA is '") + wanted +
                           "', but this machine can run only: " + usable);
}

}  // namespace fo::cpu
