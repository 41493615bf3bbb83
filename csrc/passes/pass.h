// The contract of a pass: one sweep over the elements of many tensors. A pass is a struct with:
//
//   Args                           plain data, the same for all tensors
//   Variants                       see passes/variants.h
//   kWrites, kStates               whether it has an output, and how many arrays of state
//   kMovesWeights                  true if it ends a step's update; others may leave it out
//   kSums                          how many doubles it sums over each tensor
//   begin<Real>(args, tensor_index)   a tensor's constants; nothing is run if their `idle` is set
//   run<Variant>(lanes, constants, formats, arrays, tallies)   see formats/storage.h for lanes
//
// and, if it has sums:
//
//   identity(args, k), combine(args, k, a, b)   what "sum" means, for sum number k
//   finish(args, tensor_index, sums)            takes the result
#pragma once

#include "formats/storage.h"
#include "passes/variants.h"

namespace fo {

// A length for an array that may have no use: C++ has no empty ones.
FO_INLINE constexpr int at_least_one(int count) { return count > 0 ? count : 1; }

// What a backend shapes a pass's kernels by.
struct Outline {
  u32 arrays;  // a bit for each of Operands::arrays that it may touch in some format
  int loads;   // how many arrays it reads, without masters and scales
  bool stores;
  int sums;  // that it takes tile by tile
  bool is_sweep = false;
};

FO_INLINE constexpr u32 arrays_of(int states, bool has_output, bool moves_weights) {
  const u32 of_states = ((1u << states) - 1) * (1u << kFirstState | 1u << kFirstScales);
  return 1u << kInput | u32{has_output} << kOutput | 1u << kMaster |
         u32{moves_weights} << kAverage | of_states;
}

// Whether a pass has kMovesWeights, and has it set. See passes/average.h.
template <class Pass, class = void>
inline constexpr bool kAveraged = false;
template <class Pass>
inline constexpr bool kAveraged<Pass, decltype(void(Pass::kMovesWeights))> = Pass::kMovesWeights;

// See passes/sweep.h.
template <class Pass>
inline constexpr bool kIsSweep = false;

template <class Pass>
FO_INLINE constexpr bool is_on_grid() {
  if constexpr (kIsSweep<Pass>) return Pass::kOnGrid;
  return false;
}
template <class Pass>
inline constexpr bool kIsOnGrid = is_on_grid<Pass>();

template <class Pass>
FO_INLINE constexpr Outline outline_of() {
  if constexpr (kIsSweep<Pass>) {
    return Pass::outline();
  } else {
    return {arrays_of(Pass::kStates, Pass::kWrites, kAveraged<Pass>),
            1 + Pass::kWrites + Pass::kStates, Pass::kWrites, Pass::kSums};
  }
}

// A bit for each of Operands::arrays that a kernel may touch.
template <class Variant>
FO_INLINE constexpr u32 arrays_used(Outline pass) {
  return pass.arrays & ~(Variant::kMayHaveMaster ? 0 : 1u << kMaster) &
         (Variant::kMayHaveScales ? ~0u : (1u << kFirstScales) - 1);
}

FO_INLINE constexpr int count_bits(u32 bits) {
  int count = 0;
  for (; bits != 0; bits &= bits - 1) ++count;
  return count;
}

struct PlainSums {
  template <class Args>
  static FO_INLINE double identity(const Args&, int) {
    return 0;
  }

  template <class Args, class W>
  static FO_INLINE W combine(const Args&, int, W a, W b) {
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
            splat<typename Lanes::Wide>(Pass::identity(args, i / Lanes::kTallies));
      }
    }
  }

  FO_INLINE double total(const typename Pass::Args& args, int sum) const {
    using WideMath = Math<typename Lanes::Wide>;
    double result = WideMath::lane(of[sum][0], 0);
    FO_UNROLL
    for (int i = 1; i < Lanes::kTallies * WideMath::kLanes; ++i) {
      const double next = WideMath::lane(of[sum][i / WideMath::kLanes], i % WideMath::kLanes);
      result = Pass::combine(args, sum, result, next);
    }
    return result;
  }
};

}  // namespace fo
