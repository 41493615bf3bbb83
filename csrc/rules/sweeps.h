// The contract of a rule that is written as sweeps. A sweep is a pass over one Space of a tensor.
//
// Such a rule has kStates, is_signed, Scalars and derive as in rules/rule.h, and is_exact(k) for an
// array of state that is never narrow. Each of its sweeps is a struct with:
//
//   kSpace                      what it goes over
//   kReads, kWrites             the Roles of the element-wise arrays that it uses
//   kOnGrid                     whether it goes by rows and columns, or else in the order of memory
//   kInputs, input(j)           the Slots that it reads
//   kOutputs, output(j)         the Slots that it writes
//   apply(scalars, p, g, state, in, out)
//
// A sweep over the elements reads only Kept slots, and writes only Sums. On the grid it writes no
// element-wise array, and off the grid its sums are of the whole tensor. A sweep over a side space
// is on the grid, computes in double, and reads any slot of its own space or of a coarser one.
#pragma once

#include "core/frame.h"
#include "core/operands.h"
#include "rules/rule.h"

namespace fo {

// What "sum" means. A minimum is the negated maximum of the negated values.
enum class Fold : u8 { kAdd, kAddSquares, kMax };

// An array with a number for each item of a side space.
struct Slot {
  enum Kind : u8 {
    kSum,     // doubles in the workspace; an output is folded into them
    kKept,    // in the workspace, for a later sweep over the elements
    kStored,  // the rule's array of state with that index
    kLength,  // that item of Frame::whole_lengths
  };

  Kind kind = kKept;
  Space space = Space::kTensor;
  int index = 0;  // each side space numbers its sums and its kept arrays from 0
  Fold fold = Fold::kAdd;
};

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

}  // namespace fo
