// A rule's step is a list of passes, each over one Space of every tensor. Such a pass is a struct
// that derives from one of the Over templates below, and has:
//
//   kInputs, input(j)     the Slots that it reads, if any
//   kOutputs, output(j)   the Slots that it writes, if any
//   apply(scalars, p, g, state, in, out)
//
// apply() takes one value of each array. It is a template over the value type, and uses nothing but
// operators and core/math.h. The gradient arrives unscaled, clipped and, under `maximize`, negated.
#pragma once

#include "core/frame.h"
#include "formats/variants.h"
#include "rules/rule.h"

namespace fo {

// What "sum" means. A minimum is the negated maximum of the negated values.
enum class Fold : u8 { kAdd, kAddSquares, kMax };

// An array with a number for each item of a side space.
struct Slot {
  enum Kind : u8 {
    kSum,     // doubles in the workspace; an output is folded into them
    kKept,    // in the workspace, for a later pass over the elements
    kStored,  // the rule's buffer with that index
    kLength,  // that item of Frame::whole_lengths
  };

  Kind kind = kKept;
  Space space = Space::kTensor;
  int index = 0;  // each side space numbers its sums and its kept arrays from 0
  Fold fold = Fold::kAdd;
};

FO_INLINE constexpr Slot squares(Space space, int index = 0) {
  return {Slot::kSum, space, index, Fold::kAddSquares};
}

FO_INLINE double identity_of(Fold fold) { return fold == Fold::kMax ? -infinity() : 0; }

template <class W>
FO_INLINE W combine_by(Fold fold, W a, W b) {
  return fold == Fold::kMax ? maximum(a, b) : a + b;
}

template <class W>
FO_INLINE W fold_into(Fold fold, W sum, W value) {
  return combine_by(fold, sum, fold == Fold::kAddSquares ? value * value : value);
}

// Defines kInputs and input(), or kOutputs and output(). Device code cannot index a static array.
#define FO_SLOTS(count, function, ...)                         \
  static constexpr int count = ::fo::count_slots(__VA_ARGS__); \
  static FO_INLINE constexpr Slot function(int j) {            \
    constexpr Pack<Slot, count + 1> slots{{__VA_ARGS__}};      \
    return slots.items[j];                                     \
  }

template <class... Each>
constexpr int count_slots(Each...) {
  return sizeof...(Each);
}

#define FO_APPLY(...)            \
  template <class V, class Real> \
  static FO_INLINE void apply(__VA_ARGS__)

// kRead and kWritten are the Roles of the arrays that have a number for each element.
template <class OfRule, Space kOver, bool kIsOnGrid, u16 kRead, u16 kWritten, class Kernels>
struct Over {
  using Rule = OfRule;
  using Variants = Kernels;
  static constexpr Space kSpace = kOver;
  static constexpr bool kOnGrid = kIsOnGrid;
  static constexpr u16 kReads = kRead, kWrites = kWritten;
  FO_SLOTS(kInputs, input, )
  FO_SLOTS(kOutputs, output, )
};

// In the order of memory, which blocks of coded state and random words follow. Its inputs are kept
// slots, and its outputs are sums over the whole tensor.
template <class Rule, u16 kRead, u16 kWritten, class Variants>
using OverElements = Over<Rule, Space::kElements, false, kRead, kWritten, Variants>;

// The same by rows and columns (passes/grid.h). It may sum along those, but writes no element.
template <class Rule, u16 kRead, class Variants>
using OverGrid = Over<Rule, Space::kElements, true, kRead, 0, Variants>;

// Over the rows, columns or matrices, in double. It reads slots of that space or of coarser ones.
template <class Rule, Space kOver>
using OverSide = Over<Rule, kOver, true, 0, 0, FewVariants>;

// Once for each tensor. It has apply(scalars, in, out), which leaves its results in the scalars.
template <class Rule>
using OverTensor = Over<Rule, Space::kTensor, false, 0, 0, FewVariants>;

// A rule's passes in order. Between them stand the exchanges that a sharded tensor needs.
template <class Rule, class... Item>
struct StagesOf {};

// An exchange that adds other ranks' parts to the sums which have been taken since the last one.
struct AddOverRanks {};

// Passes that need whole matrices. An exchange with a matrix's owner may take their place.
template <class... Pass>
struct AtTheOwner {};

// The only pass of a rule that has apply(scalars, p, g, state).
template <class Rule, class Variants>
struct Update : OverElements<Rule, kGradient | kWeights | buffer_roles(Rule::kStates),
                             kWeights | buffer_roles(Rule::kStates), Variants> {
  template <class V, class Scalars>
  static FO_INLINE void apply(const Scalars& s, V& p, V g, V* state, const V*, V*) {
    Rule::apply(s, p, g, state);
  }
};

// The two halves of an Update. One after the other they do what it does, provided that its rule's
// state_ignores_weights(options) is true. The first has fewer bytes to move than the whole.
template <class Whole>
struct WeightsOf : Whole {
  static constexpr u16 kWrites = kWeights;
};

template <class Whole>
struct StateOf : Whole {
  static constexpr u16 kReads = Whole::kReads & ~kWeights, kWrites = Whole::kWrites & ~kWeights;
};

template <class Rule, class Variants = StepVariants>
using ElementWise = StagesOf<Rule, Update<Rule, Variants>>;

}  // namespace fo
