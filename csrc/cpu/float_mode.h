#pragma once

#include "core/portable.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace fo::cpu {

// While it lives, this thread rounds to nearest and flushes denormals, as the GPU kernels do.
// Moments that decay into the denormals would otherwise slow a step down many times over.
class FloatMode {
 public:
  FloatMode() : saved_(get()) { set(kWanted); }
  ~FloatMode() { set(saved_); }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr u64 kWanted = 0x9fc0;  // flush to zero, exceptions masked, denormals are zero
  static u64 get() { return _mm_getcsr(); }
  static void set(u64 mode) { _mm_setcsr(static_cast<u32>(mode)); }
#elif defined(__aarch64__)
  static constexpr u64 kWanted = 1 << 24;  // FPCR.FZ
  static u64 get() {
    u64 mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(u64 mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
#error "fused-optim supports x86-64 and aarch64"
#endif

  u64 saved_;
};

}  // namespace fo::cpu
