// The part of a step that runs once per tensor: skip or not, the step count, the rule's scalars.
#pragma once

#include "rules/numbers.h"
#include "rules/philox.h"
#include "rules/rule.h"

namespace fo {

// What happens to the gradients before the rule sees them. The same for every tensor.
struct Guard {
  Number norm;        // of the gradients as stored; 0 if none was taken
  Number loss_scale;  // the gradients are divided by it
  Number overflow;    // anything but 0 skips the step
  double max_norm;    // infinite: no clipping
  bool skip_nonfinite;
  float* norm_out;    // may be null
  bool* skipped_out;  // may be null
};

// The Args of every phase of a step.
struct StepArgs {
  Guard guard;
  void* slots;  // one for each tensor
  u32 slot_bytes;
  float* ratios;           // what adapt() returned for each tensor, or the norm of Muon's direction
  double* sums = nullptr;  // if given, a rule's two for each tensor wait here for other ranks' own
};

// What a Slot fits in, unless its rule's Schema asks for more.
inline constexpr u32 kSlotBytes = 128;

// What every rule's Slot starts with.
struct alignas(16) SlotHead {
  RandomStream stream;
  bool idle;
  bool moves;  // false at lr = 0, when the weights keep their very bits
  bool is_double;

  static FO_INLINE SlotHead& at(const StepArgs& args, u32 slot) {
    return *reinterpret_cast<SlotHead*>(static_cast<u8*>(args.slots) + u64{slot} * args.slot_bytes);
  }
};

template <class Rule, class Real>
struct Slot : SlotHead {
  Real grad_factor;
  typename Rule::template Scalars<Real> scalars;

  static FO_INLINE Slot& at(const StepArgs& args, u32 slot) {
    return static_cast<Slot&>(SlotHead::at(args, slot));
  }
};

// The part of Operands that preparing needs.
struct Counters {
  float* step;
  const u32* id;
  u32 slot;
};

template <class Rule, class Real>
FO_INLINE void prepare_as(const StepArgs& args, const Options& options, const Counters& tensor) {
  const auto [step, id, index] = tensor;
  const Guard& guard = args.guard;
  const double unscale = 1 / read(guard.loss_scale);
  const double norm = read(guard.norm) * unscale;
  const bool skip = read(guard.overflow) != 0 || (guard.skip_nonfinite && any_nonfinite(norm));
  const double clip =
      guard.max_norm < infinity() ? minimum(guard.max_norm / (norm + 1e-6), 1.0) : 1;
  if (index == 0 && guard.norm_out) *guard.norm_out = static_cast<float>(norm);
  if (index == 0 && guard.skipped_out) *guard.skipped_out = skip;

  double option[kMaxOptions];
  FO_UNROLL
  for (int i = 0; i < kMaxOptions; ++i) option[i] = read(options[i]);
  const float count = *step + 1;
  if (!skip) *step = count;

  auto& slot = Slot<Rule, Real>::at(args, index);
  zero(slot);  // its padding too, which kernels load along with the rest
  slot.idle = skip;
  slot.moves = option[kLr] != 0;
  slot.is_double = kSame<Real, double>;
  slot.grad_factor = (option[kMaximize] != 0 ? -unscale : unscale) * clip;
  const u64 seed = options[kSeed].bits;
  slot.stream = {{static_cast<u32>(seed), static_cast<u32>(seed >> 32)},
                 static_cast<u32>(static_cast<u64>(count)),
                 id ? *id : 0,
                 0};
  slot.scalars = Rule::template derive<Real>(option, static_cast<u64>(count));
}

template <class Rule>
FO_INLINE void prepare(const StepArgs& args, const Options& options, Formats formats,
                       const Counters& tensor) {
  if (formats.is_double()) {
    prepare_as<Rule, double>(args, options, tensor);
  } else {
    prepare_as<Rule, float>(args, options, tensor);
  }
}

}  // namespace fo
