// Makes a pass of one sweep of a rule: see rules/sweeps.h. run() takes it in the order of memory.
// Each backend takes it over the grid with the parts that are here, and with passes/grid.h.
#pragma once

#include "passes/update.h"
#include "rules/sweeps.h"

namespace fo {

// `reads` and `writes` are sets of Roles.
FO_INLINE constexpr Outline sweep_outline(int states, u16 reads, u16 writes, int sums) {
  return {arrays_of(states, true, writes & kWeights), count_bits(reads & ~kAverages), writes != 0,
          sums, true};
}

template <class Rule, class Real>
struct SweepConstants : TensorConstants<Rule, Real> {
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

template <class Rule, class Body, class Kernels>
struct Sweep : Body {
  using Args = StepArgs;
  using Variants = Kernels;
  using Body::input, Body::output, Body::kInputs, Body::kOutputs, Body::kSpace;
  static constexpr int kSums = Body::kOnGrid ? 0 : kOutputs;
  static constexpr bool kMovesWeights = Body::kWrites & kWeights;

  static FO_INLINE constexpr Outline outline() {
    return sweep_outline(Rule::kStates, Body::kReads, Body::kWrites, kSums);
  }

  // Whether it reads any state that may be narrow.
  static FO_INLINE constexpr bool decodes() {
    bool found = false;
    for (int k = 0; k < Rule::kStates; ++k) {
      found |= Body::kReads & buffer_role(k) && !Rule::is_exact(k);
    }
    return found;
  }

  // What one thread has of the arrays and slots, and makes of them.
  template <class V, int kValues>
  struct Work {
    Pack<V, kValues> p{}, g{};
    V state[kValues][at_least_one(Rule::kStates)]{};
    V in[kValues][at_least_one(kInputs)], out[kValues][at_least_one(kOutputs)];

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
  static FO_INLINE SweepConstants<Rule, Real> begin(const Args& args, u32 tensor_index) {
    const auto constants = RulePass<Rule>::template begin<Real>(args, tensor_index);
    if constexpr (kInputs + kOutputs == 0) return {constants, {}, {}};
    return {constants, frame_at(args, tensor_index), args.sides};
  }

  // Whether each aligned run of that many elements lies in one row, if the sweep cares.
  template <class Real>
  static FO_INLINE bool has_runs_of(int length, const SweepConstants<Rule, Real>& tensor) {
    return !needs_sites() || (tensor.frame.is_row_major && tensor.frame.columns % length == 0);
  }

  static FO_INLINE double identity(const Args&, int j) { return identity_of(output(j).fold); }

  template <class W>
  static FO_INLINE W combine(const Args&, int j, W a, W b) {
    return combine_by(output(j).fold, a, b);
  }

  template <class Variant, class Lanes>
  static FO_INLINE void load_elements(const Lanes& lanes, Formats formats, void* const* arrays,
                                      WorkOf<Lanes>& work) {
    if constexpr ((Body::kReads & kBuffers) != 0) {
      FO_UNROLL
      for (int k = 0; k < Rule::kStates; ++k) {
        if (!(Body::kReads & buffer_role(k))) continue;
        const auto values =
            load_state<Variant>(lanes, formats_of(formats, k), arrays, k, Rule::is_signed(k));
        FO_UNROLL
        for (int i = 0; i < Lanes::kValues; ++i) work.state[i][k] = values[i];
      }
    }
    if (Body::kReads & kWeights) work.p = load_weights<Variant>(lanes, formats, arrays);
    if (Body::kReads & kGradient) work.g = load(lanes, formats.input, arrays[kInput]);
  }

  // Loads the inputs of kValues values that are consecutive in a row. On a GPU, the row's length
  // and the first column are multiples of four.
  template <int kValues, class V, class Real>
  static FO_INLINE void load_inputs(const SweepConstants<Rule, Real>& tensor, Site site,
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
  static FO_INLINE void compute_one(const SweepConstants<Rule, Real>& tensor,
                                    Work<V, kValues>& work, int i) {
    Body::apply(tensor.scalars, work.p[i], tensor.grad_factor * work.g[i], work.state[i],
                work.in[i], work.out[i]);
  }

  template <class V, int kValues, class Real>
  static FO_INLINE void compute(const SweepConstants<Rule, Real>& tensor, Work<V, kValues>& work) {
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
  static FO_INLINE void run(const Lanes& lanes, const SweepConstants<Rule, Real>& tensor,
                            Formats formats, void* const* arrays, Tally<Lanes>* tallies) {
    WorkOf<Lanes> work;
    load_elements<Variant>(lanes, formats, arrays, work);
    if constexpr (needs_sites()) {
      load_inputs_in_order(lanes, tensor, work);
    } else if constexpr (kInputs > 0) {
      load_inputs<Lanes::kValues>(tensor, {}, work.in);
    }
    [[maybe_unused]] const auto random =
        Body::kWrites ? tensor.random_bits(lanes, formats) : BitsOf<Lanes>{};
    compute(tensor, work);

    if constexpr ((Body::kWrites & kBuffers) != 0) {
      FO_UNROLL
      for (int k = 0; k < Rule::kStates; ++k) {
        if (!(Body::kWrites & buffer_role(k))) continue;
        Values<Lanes> values;
        FO_UNROLL
        for (int i = 0; i < Lanes::kValues; ++i) values[i] = work.state[i][k];
        store_state<Variant>(lanes, formats_of(formats, k), arrays, k, Rule::is_signed(k), values,
                             random);
      }
    }
    if constexpr (kMovesWeights) {
      if (tensor.moves) store_weights<Variant>(lanes, formats, arrays, work.p, random);
    }
    if constexpr (kSums > 0) {
      FO_UNROLL
      for (int j = 0; j < kSums; ++j) add_to(tallies[j], lanes, work, j);
    }
  }

 private:
  static FO_INLINE Formats formats_of(Formats formats, int k) {
    if (Rule::is_exact(k)) formats.state = formats.plain();
    return formats;
  }

  static FO_INLINE constexpr bool needs_sites() {
    bool found = false;
    for (int j = 0; j < kInputs; ++j) found |= input(j).space != Space::kTensor;
    return found;
  }

  template <class Lanes, class Real>
  static FO_INLINE void load_inputs_in_order(const Lanes& lanes,
                                             const SweepConstants<Rule, Real>& tensor,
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

template <class Rule, class Body, class Kernels>
inline constexpr bool kIsSweep<Sweep<Rule, Body, Kernels>> = true;

}  // namespace fo
