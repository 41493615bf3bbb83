// Vector norms, accumulated in double.
#pragma once

#include "passes/pass.h"

namespace fo {

struct NormArgs {
  double order;
  void* norms;  // one for each tensor
  bool as_double;
};

struct NormPass {
  using Args = NormArgs;
  using Variants = OpVariants;
  static FO_INLINE constexpr Outline outline() { return {1u << kInput, 1, false, 1}; }

  struct Constants {
    static constexpr bool idle = false;
    Args args;
  };

  template <class Real>
  static FO_INLINE Constants begin(const Args& args, u32) {
    return {args};
  }

  static FO_INLINE void put(const Args& args, u32 tensor_index, double norm) {
    if (args.as_double) {
      static_cast<double*>(args.norms)[tensor_index] = norm;
    } else {
      static_cast<float*>(args.norms)[tensor_index] = static_cast<float>(norm);
    }
  }
};

struct L2Norm : NormPass {
  static FO_INLINE double identity(const Args&, int) { return 0; }

  template <class W>
  static FO_INLINE W combine(const Args&, int, W a, W b) {
    return a + b;
  }

  template <class, class Lanes>
  static FO_INLINE void run(const Lanes& lanes, const Constants&, Formats formats,
                            void* const* arrays, Tally<Lanes>* tallies) {
    add_squares(lanes, load(lanes, formats.input, arrays[kInput]), tallies[0]);
  }

  static FO_INLINE void finish(const Args& args, u32 tensor_index, const double* sums) {
    put(args, tensor_index, sqrt(sums[0]));
  }
};

// The orders of torch.linalg.vector_norm: ±inf takes an extreme, and 0 counts what is not zero.
struct AnyNorm : NormPass {
  static FO_INLINE double identity(const Args& args, int) {
    return args.order == -infinity() ? infinity() : 0;
  }

  template <class W>
  static FO_INLINE W combine(const Args& args, int, W a, W b) {
    if (args.order == infinity()) return maximum(a, b);
    return args.order == -infinity() ? minimum(a, b) : a + b;
  }

  template <class, class Lanes>
  static FO_INLINE void run(const Lanes& lanes, const Constants& constants, Formats formats,
                            void* const* arrays, Tally<Lanes>* tallies) {
    const double order = constants.args.order;
    const auto wide =
        lanes.widen(load(lanes, formats.input, arrays[kInput]), order < 0 ? infinity() : 0);
    FO_UNROLL
    for (int i = 0; i < Lanes::kWides; ++i) {
      auto& tally = tallies[0][i % Lanes::kTallies];
      tally = combine(constants.args, 0, tally, term(order, abs(wide[i])));
    }
  }

  static FO_INLINE void finish(const Args& args, u32 tensor_index, const double* sums) {
    put(args, tensor_index,
        takes_powers(args.order) ? Math<double>::pow(sums[0], 1 / args.order) : sums[0]);
  }

 private:
  static FO_INLINE bool takes_powers(double order) {
    return order != 0 && order != 1 && abs(order) != infinity();
  }

  template <class W>
  static FO_INLINE W term(double order, W magnitude) {
    if (order == 0) return magnitude != W{} ? splat<W>(1.0) : W{};
    if (!takes_powers(order)) return magnitude;
    for (int i = 0; i < Math<W>::kLanes; ++i) {
      Math<W>::set_lane(magnitude, i, Math<double>::pow(Math<W>::lane(magnitude, i), order));
    }
    return magnitude;
  }
};

}  // namespace fo
