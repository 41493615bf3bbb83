// Adds loads, stores and sums to the arithmetic of one of a rule's passes (rules/passes.h). run()
// takes it in the order of memory. A backend takes it over the grid with the parts that are here.
#pragma once

#include "formats/state.h"
#include "formats/weights.h"
#include "passes/pass.h"
#include "passes/prepare.h"
#include "rules/limit.h"
#include "rules/passes.h"

namespace fo {

// The pass that moves the weights may also sum the squares of the unscaled gradient, of the change
// of the weights, and of the new weights. These sums follow its own.
inline constexpr int kStatistics = 3;

// `used` and `written` are sets of Roles. The first has the buffers of any stored slots too.
FO_INLINE constexpr Outline outline_of(Space space, bool is_on_grid, u16 used, u16 written,
                                       int inputs, int outputs, bool takes_statistics) {
  if (takes_statistics) used |= kGradient | kWeights;
  const auto has = [roles = used | written](u16 role, u32 arrays) {
    return roles & role ? arrays : 0;
  };
  u32 arrays = has(kGradient, 1u << kInput) | has(kWeights, 1u << kOutput | 1u << kMaster) |
               (written & kWeights ? 1u << kAverage : 0) | has(kDirections, 1u << kDirection) |
               has(kUnitDirections, 1u << kUnitDirection) |
               has(kOrthogonalDirections, 1u << kOrthogonalDirection);
  for (int k = 0; k < kMaxStates; ++k) {
    arrays |= has(buffer_role(k), (1u << kFirstState | 1u << kFirstScales) << k);
  }
  const bool is_over_elements = space == Space::kElements;
  const int sums = is_over_elements && !is_on_grid ? outputs + takes_statistics * kStatistics : 0;
  return {arrays,
          is_over_elements ? count_bits(used) : 0,
          written != 0,
          sums,
          true,
          space,
          is_on_grid,
          inputs > 0,
          takes_statistics};
}

FO_INLINE constexpr u16 role_of(Slot slot) {
  return slot.kind == Slot::kStored ? buffer_role(slot.index) : 0;
}

// What a pass knows of one tensor.
template <class Rule, class Real>
struct TensorConstants : TensorScalars<Rule, Real> {
  const IndexMap* map;  // may be read only if the formats say that the tensor is scattered
  Frame frame;
  Sides sides;

  // The array of a slot that is kept or stored.
  FO_INLINE Real* array_of(Slot slot, void* const* arrays) const {
    if (slot.kind == Slot::kStored) return static_cast<Real*>(arrays[kFirstState + slot.index]);
    u8* first = sides.kept + frame.kept_at[static_cast<int>(slot.space)];
    return reinterpret_cast<Real*>(first) + slot.index * frame.pitch(slot.space);
  }

  template <class T>
  FO_INLINE T read(Slot slot, Space passed, Site site, void* const* arrays) const {
    if (slot.kind == Slot::kLength) return frame.whole_lengths[slot.index];
    const i64 at = frame.index_in(slot.space, passed, site);
    if (slot.kind == Slot::kSum) return sides.sums[frame.first_sum(slot.space, slot.index) + at];
    return array_of(slot, arrays)[at];
  }
};

template <class Body, bool kTakesStatistics = false>
struct RulePass : Body {
  using Args = StepArgs;
  using Rule = typename Body::Rule;
  using Variants = Choose<kTakesStatistics && kSame<typename Body::Variants, StepVariants>,
                          CommonVariants, typename Body::Variants>;
  using Body::input, Body::output, Body::kInputs, Body::kOutputs, Body::kSpace;
  using Body::kReads, Body::kWrites;

  static FO_INLINE constexpr Outline outline() {
    u16 used = kReads;
    for (int j = 0; j < kInputs; ++j) used |= role_of(input(j));
    for (int j = 0; j < kOutputs; ++j) used |= role_of(output(j));
    return outline_of(kSpace, Body::kOnGrid, used, kWrites, kInputs, kOutputs, kTakesStatistics);
  }

  // Whether it reads any state that has the group's encoding.
  static FO_INLINE constexpr bool decodes() {
    bool found = false;
    for (int k = 0; k < Rule::kStates; ++k) {
      found |= kReads & buffer_role(k) && Rule::encoding_of(k, Encoding::kInt8) == Encoding::kInt8;
    }
    return found;
  }

  // What one thread has of the arrays and slots, and makes of them.
  template <class V, int kValues>
  struct Work {
    Pack<V, kValues> p{}, g{};
    V state[kValues][Rule::kStates + 1]{};  // the last is for a direction
    V in[kValues][at_least_one(kInputs)], out[kValues][at_least_one(kOutputs)];

    FO_INLINE void set_state(int k, const Pack<V, kValues>& values) {
      FO_UNROLL
      for (int i = 0; i < kValues; ++i) state[i][k] = values[i];
    }

    FO_INLINE Pack<V, kValues> state_values(int k) const {
      Pack<V, kValues> values;
      FO_UNROLL
      for (int i = 0; i < kValues; ++i) values[i] = state[i][k];
      return values;
    }

    FO_INLINE Pack<V, kValues> output_values(int j) const {
      Pack<V, kValues> values;
      FO_UNROLL
      for (int i = 0; i < kValues; ++i) values[i] = out[i][j];
      return values;
    }
  };
  template <class Lanes>
  using WorkOf = Work<typename Lanes::Value, Lanes::kValues>;

  template <class Real>
  static FO_INLINE TensorConstants<Rule, Real> begin(const Args& args, u32 tensor_index) {
    const auto& scalars = TensorScalars<Rule, Real>::at(args, tensor_index);
    const IndexMap* map = index_map_at(args, tensor_index);
    if constexpr (kInputs == 0 && !Body::kOnGrid) return {scalars, map, {}, {}};
    return {scalars, map, frame_at(args, tensor_index), args.sides};
  }

  // Whether each aligned run of that many elements lies in one row, if the pass cares.
  template <class Real>
  static FO_INLINE bool has_runs_of(int length, const TensorConstants<Rule, Real>& tensor) {
    return kInputs == 0 || (tensor.frame.is_row_major && tensor.frame.columns % length == 0);
  }

  static FO_INLINE double identity(const Args&, int j) { return identity_of(fold_of(j)); }

  template <class W>
  static FO_INLINE W combine(const Args&, int j, W a, W b) {
    return combine_by(fold_of(j), a, b);
  }

  template <class Variant, class Lanes>
  static FO_INLINE void load_elements(const Lanes& lanes, Formats formats, void* const* arrays,
                                      WorkOf<Lanes>& work) {
    FO_UNROLL
    for (int k = 0; k < Rule::kStates; ++k) {
      if (!(kReads & buffer_role(k))) continue;
      work.set_state(
          k, load_state<Variant>(lanes, formats_of(formats, k), arrays, k, Rule::is_signed(k)));
    }
    if (kReads & kWeights || kTakesStatistics)
      work.p = load_weights<Variant>(lanes, formats, arrays);
    if (kReads & kGradient || kTakesStatistics) work.g = load(lanes, formats.input, arrays[kInput]);
    if constexpr ((kReads & kDirections) != 0) {
      work.set_state(Rule::kStates, load(lanes, DType::kBFloat16, arrays[kDirection]));
    } else if constexpr ((kReads & kOrthogonalDirections) != 0) {
      work.set_state(Rule::kStates, load(lanes, formats.iterated, arrays[kOrthogonalDirection]));
    }
  }

  // Loads the inputs of kValues values that are consecutive in a row. On a GPU, the row's length
  // and the first column are multiples of four.
  template <int kValues, class V, class Real>
  static FO_INLINE void load_inputs(const TensorConstants<Rule, Real>& tensor, Site site,
                                    V (*in)[at_least_one(kInputs)]) {
    FO_UNROLL
    for (int j = 0; j < kInputs; ++j) {
      const Slot slot = input(j);
      const Real* from =
          tensor.array_of(slot, nullptr) + tensor.frame.index_in(slot.space, kSpace, site);
      struct alignas(16) Run {
        V values[kValues];
      } run;
      if (slot.space == Space::kColumns) {
#if defined(FO_ON_GPU)
        run = *reinterpret_cast<const Run*>(from);
#else
        __builtin_memcpy(run.values, from, sizeof(run.values));
#endif
      }
      FO_UNROLL
      for (int i = 0; i < kValues; ++i) {
        in[i][j] = slot.space == Space::kColumns ? run.values[i] : splat<V>(*from);
      }
    }
  }

  template <class V, int kValues, class Real>
  static FO_INLINE void compute_one(const TensorConstants<Rule, Real>& tensor,
                                    Work<V, kValues>& work, int i) {
    Body::apply(tensor.scalars, work.p[i], tensor.grad_factor * work.g[i], work.state[i],
                work.in[i], work.out[i]);
  }

  template <class V, int kValues, class Real>
  static FO_INLINE void compute(const TensorConstants<Rule, Real>& tensor, Work<V, kValues>& work) {
    FO_UNROLL
    for (int i = 0; i < kValues; ++i) compute_one(tensor, work, i);
  }

  template <class Lanes>
  static FO_INLINE void add_to(Tally<Lanes>& tally, const Lanes& lanes, const WorkOf<Lanes>& work,
                               int j) {
    const Fold fold = output(j).fold;
    const auto wide = lanes.widen(work.output_values(j), identity_of(fold));
    FO_UNROLL
    for (int i = 0; i < Lanes::kWides; ++i) {
      tally[i % Lanes::kTallies] = fold_into(fold, tally[i % Lanes::kTallies], wide[i]);
    }
  }

  template <class Variant, class Lanes, class Real>
  static FO_INLINE void run(const Lanes& lanes, const TensorConstants<Rule, Real>& tensor,
                            Formats formats, void* const* arrays, Tally<Lanes>* tallies) {
    WorkOf<Lanes> work;
    load_elements<Variant>(lanes, formats, arrays, work);
    if constexpr (Variant::kMayHaveScales && (kReads & buffer_roles(2)) == buffer_roles(2)) {
      if (formats.state == Encoding::kInt4) {
        FO_UNROLL
        for (int i = 0; i < Lanes::kValues; ++i) {
          limit_moments(tensor.scalars, work.state[i][0], work.state[i][1]);
        }
      }
    }
    if constexpr (kInputs > 0) load_inputs_in_order(lanes, tensor, work);
    BitsOf<Lanes> random{};
    if constexpr (kSame<Real, float> && (kWrites & (kWeights | kBuffers)) != 0) {
      if (formats.is_random()) {
        random = lanes.random(tensor.stream, formats.is_scattered ? tensor.map : nullptr);
      }
    }
    [[maybe_unused]] const Values<Lanes> before = work.p;
    compute(tensor, work);

    const bool runs = !kTakesStatistics || !tensor.idle;
    if (runs) {
      store_elements<Variant>(lanes, formats, arrays, work, tensor.moves, random);
      FO_UNROLL
      for (int j = 0; j < kOutputs; ++j) add_to(tallies[j], lanes, work, j);
    }
    if constexpr (kTakesStatistics) {
      Values<Lanes> after = before, change;
      if (runs && tensor.moves) {
        const bool was_rounded = size_of(formats.output) == 2 && !formats.has_master();
        after = was_rounded ? load(lanes, formats.output, arrays[kOutput]) : work.p;
      }
      FO_UNROLL
      for (int i = 0; i < Lanes::kValues; ++i) {
        work.g[i] *= tensor.unscale;
        // An infinite weight, as in a mask, has not changed either.
        change[i] = after[i] == before[i] ? typename Lanes::Value{} : after[i] - before[i];
      }
      add_squares(lanes, work.g, tallies[kOutputs]);
      add_squares(lanes, change, tallies[kOutputs + 1]);
      add_squares(lanes, after, tallies[kOutputs + 2]);
    }
  }

  // In place of begin() and run(), for a pass over Space::kTensor.
  template <class Real>
  static FO_INLINE void run_once(const Args& args, u32 tensor_index, void* const* arrays) {
    auto& tensor = TensorScalars<Rule, Real>::at(args, tensor_index);
    if (tensor.idle) return;
    const auto sum = [&](Slot slot) -> double& {
      return args.sides.sums[i64{slot.index} * args.sides.tensors + tensor_index];
    };
    const auto stored = [&](Slot slot) -> Real& {
      return *static_cast<Real*>(arrays[kFirstState + slot.index]);
    };
    double in[at_least_one(kInputs)] = {}, out[at_least_one(kOutputs)];
    FO_UNROLL
    for (int j = 0; j < kInputs; ++j) {
      const Slot slot = input(j);
      in[j] = slot.kind == Slot::kLength ? frame_at(args, tensor_index).whole_lengths[slot.index]
              : slot.kind == Slot::kSum  ? sum(slot)
                                         : stored(slot);
    }
    Body::apply(tensor.scalars, in, out);
    FO_UNROLL
    for (int j = 0; j < kOutputs; ++j) {
      if (output(j).kind == Slot::kSum) sum(output(j)) = out[j];
      if (output(j).kind == Slot::kStored) stored(output(j)) = static_cast<Real>(out[j]);
    }
  }

 private:
  static FO_INLINE constexpr Fold fold_of(int j) {
    return j < kOutputs ? output(j).fold : Fold::kAdd;
  }

  static FO_INLINE Formats formats_of(Formats formats, int k) {
    formats.state = Rule::encoding_of(k, formats.state);
    return formats;
  }

  template <class Variant, class Lanes>
  static FO_INLINE void store_elements(const Lanes& lanes, Formats formats, void* const* arrays,
                                       const WorkOf<Lanes>& work, bool moves,
                                       const BitsOf<Lanes>& random) {
    FO_UNROLL
    for (int k = 0; k < Rule::kStates; ++k) {
      if (!(kWrites & buffer_role(k))) continue;
      store_state<Variant>(lanes, formats_of(formats, k), arrays, k, Rule::is_signed(k),
                           work.state_values(k), random);
    }
    if constexpr ((kWrites & kDirections) != 0) {
      store(lanes, DType::kBFloat16, arrays[kDirection], work.state_values(Rule::kStates));
    } else if constexpr ((kWrites & kUnitDirections) != 0) {
      store(lanes, formats.iterated, arrays[kUnitDirection], work.state_values(Rule::kStates));
    }
    if constexpr ((kWrites & kWeights) != 0) {
      if (moves) store_weights<Variant>(lanes, formats, arrays, work.p, random);
    }
  }

  template <class Lanes, class Real>
  static FO_INLINE void load_inputs_in_order(const Lanes& lanes,
                                             const TensorConstants<Rule, Real>& tensor,
                                             WorkOf<Lanes>& work) {
    using V = typename Lanes::Value;
    constexpr int kValues = Lanes::kValues / Lanes::kRuns, kLength = kValues * Math<V>::kLanes;
    const Frame& frame = tensor.frame;
    FO_UNROLL
    for (int run = 0; run < Lanes::kRuns; ++run) {
      const i64 first = frame.begin + lanes.first_of_run(run);
      const int length = lanes.length_of_run(run);
      Site site = frame.site_of(first);
      if (Lanes::kHasWholeRuns ||
          (length == kLength && frame.is_row_major && site.column + kLength <= frame.columns &&
           frame.columns % Lanes::kRunAlignment == 0)) {
        load_inputs<kValues>(tensor, site, work.in + run * kValues);
        continue;
      }
      Pack<Real, kLength> values[kInputs] = {};
      FO_UNROLL_ON_GPU
      for (int i = 0; i < kLength; ++i) {
        if (i >= length) continue;
        if (i > 0) site = frame.next_site(site, first + i);
        FO_UNROLL
        for (int j = 0; j < kInputs; ++j) {
          values[j][i] = tensor.template read<Real>(input(j), kSpace, site, nullptr);
        }
      }
      FO_UNROLL
      for (int j = 0; j < kInputs; ++j) {
        const auto packed = bit_cast<Pack<V, kValues>>(values[j]);
        FO_UNROLL
        for (int i = 0; i < kValues; ++i) work.in[run * kValues + i][j] = packed[i];
      }
    }
  }
};

}  // namespace fo
