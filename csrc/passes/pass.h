// What a backend needs of a pass, which is one loop over many tensors. A pass is a struct with:
//
//   Args                              plain data, the same for all tensors
//   Variants                          see formats/variants.h
//   outline()                         what its kernels are shaped by
//   begin<Real>(args, tensor_index)   a tensor's constants; with `idle` set, nothing is written
//   run<Variant>(lanes, constants, formats, arrays, tallies)   see formats/storage.h for lanes
//
// If it has sums, identity(args, k) and combine(args, k, a, b) say what "sum" means for number k.
// passes/rule_pass.h makes all this of a rule's arithmetic. Any other pass with sums gives them to
// its finish(args, tensor_index, sums).
#pragma once

#include "formats/storage.h"
#include "formats/variants.h"

namespace fo {

// A length for an array that may have no use: C++ has no empty ones.
FO_INLINE constexpr int at_least_one(int count) { return count > 0 ? count : 1; }

struct Outline {
  u32 arrays;  // a bit for each of Operands::arrays that it may touch in some format
  int loads;   // how many arrays it reads, without masters and scales
  bool stores;
  int sums = 0;  // that it takes tile by tile
  // The rest is for a rule's pass.
  bool is_of_rule = false;
  Space space = Space::kElements;
  bool is_on_grid = false;
  bool has_inputs = false;
  bool takes_statistics = false;  // then it runs in a skipped step too

  FO_INLINE constexpr bool averages() const { return arrays >> kAverage & 1; }
};

inline constexpr u32 kInputAndOutput = 1u << kInput | 1u << kOutput;

template <class Pass>
inline constexpr int kSumsOf = Pass::outline().sums;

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

// The running sums of one thread.
template <class Pass, class Lanes>
struct Tallies {
  Tally<Lanes> of[at_least_one(kSumsOf<Pass>)];

  explicit FO_INLINE Tallies(const typename Pass::Args& args) {
    if constexpr (kSumsOf<Pass> > 0) {
      FO_UNROLL
      for (int i = 0; i < kSumsOf<Pass> * Lanes::kTallies; ++i) {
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
