// The part of a step that runs once per tensor: skip or not, the step count, the rule's scalars.
#pragma once

#include "core/shard.h"
#include "formats/numbers.h"
#include "formats/philox.h"
#include "rules/rule.h"

namespace fo {

// What happens to the gradients before the rule sees them. The same for every tensor.
struct GradientScaling {
  Number norm;        // of the gradients as stored; 0 if none was taken
  Number loss_scale;  // the gradients are divided by it
  Number overflow;    // anything but 0 skips the step
  double max_norm;    // infinite: no clipping
  bool skip_nonfinite;
  float* norm_out;    // may be null
  bool* skipped_out;  // may be null

  FO_INLINE double unscale() const { return 1 / read(loss_scale); }
  FO_INLINE double unscaled_norm() const { return read(norm) * unscale(); }
  FO_INLINE bool skips() const {
    return read(overflow) != 0 || (skip_nonfinite && any_nonfinite(unscaled_norm()));
  }
};

// The Args of every pass of a step.
struct StepArgs {
  GradientScaling scaling;
  void* scalars;  // a record for each tensor, which starts with its TensorScalars
  u32 scalars_bytes;
  u32 whole_tensors;  // any later records are of sections of tensors, and count no step
  Sides sides;
};

// The TensorScalars of built-in rules are at least this far apart, so that each has its cache line.
inline constexpr u32 kScalarsBytes = 128;

// What every rule's TensorScalars starts with.
struct alignas(16) ScalarsHead {
  RandomStream stream;
  bool idle;
  bool moves;  // false at lr = 0, when the weights keep their very bits
  bool starts_average;
  bool average_is_nearer;  // than the weights, to the new average

  static FO_INLINE ScalarsHead& at(const StepArgs& args, u32 tensor_index) {
    return *reinterpret_cast<ScalarsHead*>(static_cast<u8*>(args.scalars) +
                                           u64{tensor_index} * args.scalars_bytes);
  }
};

template <class Rule, class Real>
struct TensorScalars : ScalarsHead {
  Real grad_factor;
  Real average_share;  // of the way from the average to the weights, counted from the nearer one
  typename Rule::template Scalars<Real> scalars;
  Real unscale;

  static FO_INLINE TensorScalars& at(const StepArgs& args, u32 tensor_index) {
    return static_cast<TensorScalars&>(ScalarsHead::at(args, tensor_index));
  }
};

// If any tensor of a step is scattered, each tensor's record has room for its map at the end.
FO_INLINE IndexMap* index_map_at(const StepArgs& args, u32 tensor_index) {
  return reinterpret_cast<IndexMap*>(&ScalarsHead::at(args, tensor_index + 1)) - 1;
}

FO_INLINE Frame& frame_at(const StepArgs& args, u32 tensor_index) {
  u8* record = reinterpret_cast<u8*>(&ScalarsHead::at(args, tensor_index));
  return *reinterpret_cast<Frame*>(record + args.sides.frame_offset);
}

// A shard or a section that rounds at random, and is not the start of its tensor.
struct ShardPlace {
  IndexMap map;
  u32 tensor_index;
  u64 begin = 0;  // of a section, among the elements of the shard
};

// Follows prepare(), and makes a shard draw the words that its elements have in the whole tensor.
FO_INLINE void place_shard(const StepArgs& args, const ShardPlace& shard) {
  const bool is_scattered = shard.map.is_scattered();
  if (is_scattered) *index_map_at(args, shard.tensor_index) = shard.map;
  const u64 first = shard.begin + (is_scattered ? 0 : shard.map.first);
  ScalarsHead::at(args, shard.tensor_index).stream.first_quad = first / 4;
}

// The part of Operands that preparing needs.
struct Counters {
  float* step;  // null if nothing is counted
  u32* id;
  float* averaged;
  u32 tensor_index;
};

// A float32 count stops at 2^24. From there each step adds this to the id instead, so that the
// random words stay new. It is odd, so no id comes back within 2^32 steps.
inline constexpr u32 kIdStride = 0x9e3779b9;

template <class Rule, class Real>
FO_INLINE void prepare_as(const StepArgs& args, const Options& options, const Counters& counters) {
  const auto [step, id, averaged, index] = counters;
  const GradientScaling& scaling = args.scaling;
  const double unscale = scaling.unscale(), norm = scaling.unscaled_norm();
  const bool skip = scaling.skips();
  const double clip =
      scaling.max_norm < infinity() ? minimum(scaling.max_norm / (norm + 1e-6), 1.0) : 1;
  if (index == 0 && scaling.norm_out) *scaling.norm_out = static_cast<float>(norm);
  if (index == 0 && scaling.skipped_out) *scaling.skipped_out = skip;

  double option[kMaxOptions];
  FO_UNROLL
  for (int i = 0; i < kMaxOptions; ++i) option[i] = read(options[i]);
  const float before = step ? *step : 0, count = before + 1;
  const bool has_stopped = count == before;
  const u32 stream_id = id ? *id + (has_stopped ? kIdStride : 0) : 0;
  const double updates = averaged ? double{*averaged} + 1 : 0;
  const double decay =
      averaged ? minimum(option[kEmaDecay], (1 + updates) / (10 + updates)) : option[kEmaDecay];
  if (step && !skip && index < args.whole_tensors) {
    *step = count;
    if (averaged) *averaged = static_cast<float>(updates);
    if (id && has_stopped) *id = stream_id;
  }

  auto& tensor = TensorScalars<Rule, Real>::at(args, index);
  zero(tensor);  // its padding too, which kernels load along with the rest
  tensor.idle = skip;
  tensor.moves = option[kLr] != 0;
  tensor.unscale = unscale;
  tensor.grad_factor = (option[kMaximize] != 0 ? -unscale : unscale) * clip;
  tensor.starts_average = bit_cast<u32>(before) == 0x80000000u;  // -0: see _state/counts.py
  tensor.average_is_nearer = decay > 0.5;
  tensor.average_share = (tensor.average_is_nearer ? 1 : 0) - decay;
  const u64 seed = options[kSeed].bits;
  tensor.stream = {{static_cast<u32>(seed), static_cast<u32>(seed >> 32)},
                   static_cast<u32>(static_cast<u64>(count)),
                   stream_id,
                   0};
  tensor.scalars = Rule::template derive<Real>(option, static_cast<u64>(count));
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
