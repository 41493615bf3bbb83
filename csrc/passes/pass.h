// The contract of a pass: one sweep over the elements of many tensors. A pass is a struct with:
//
//   Args                           plain data, the same for all tensors
//   Variants                       see passes/variants.h
//   kWrites, kStates               whether it has an output, and how many arrays of state
//   kSums                          how many doubles it sums over each tensor
//   begin<Real>(args, tensor_index)        a tensor's constants; if their `idle` is set, nothing is
//   run run<Variant>(lanes, constants, formats, arrays, tallies)   see formats/storage.h for lanes
//
// and, if it has sums:
//
//   identity(args), combine(args, a, b)   what "sum" means
//   finish(args, tensor_index, sums)              takes the result
#pragma once

#include "formats/storage.h"
#include "passes/variants.h"

namespace fo {

// A length for an array that may have no use: C++ has no empty ones.
FO_INLINE constexpr int at_least_one(int count) { return count > 0 ? count : 1; }

// A bit for each of Operands::arrays that a kernel may touch.
template <class Pass, class Variant>
FO_INLINE constexpr u32 arrays_used() {
  const u32 states = (1u << Pass::kStates) - 1;
  return 1u << kInput | (Pass::kWrites ? 1u << kOutput : 0) |
         (Variant::kMayHaveMaster ? 1u << kMaster : 0) | states << kFirstState |
         (Variant::kMayHaveScales ? states << kFirstScales : 0);
}

FO_INLINE constexpr int count_bits(u32 bits) {
  int count = 0;
  for (; bits != 0; bits &= bits - 1) ++count;
  return count;
}

struct PlainSums {
  template <class Args>
  static FO_INLINE double identity(const Args&) {
    return 0;
  }

  template <class Args, class W>
  static FO_INLINE W combine(const Args&, W a, W b) {
    return a + b;
  }
};

// The running sums of one thread.
template <class Pass, class Lanes>
struct Tallies {
  Tally<Lanes> of[at_least_one(Pass::kSums)];

  explicit FO_INLINE Tallies(const typename Pass::Args& args) {
    if constexpr (Pass::kSums > 0) {
      FO_UNROLL
      for (int i = 0; i < Pass::kSums * Lanes::kTallies; ++i) {
        of[i / Lanes::kTallies][i % Lanes::kTallies] =
            splat<typename Lanes::Wide>(Pass::identity(args));
      }
    }
  }

  FO_INLINE double total(const typename Pass::Args& args, int sum) const {
    using WideMath = Math<typename Lanes::Wide>;
    double result = WideMath::lane(of[sum][0], 0);
    FO_UNROLL
    for (int i = 1; i < Lanes::kTallies * WideMath::kLanes; ++i) {
      const double next = WideMath::lane(of[sum][i / WideMath::kLanes], i % WideMath::kLanes);
      result = Pass::combine(args, result, next);
    }
    return result;
  }
};

}  // namespace fo
