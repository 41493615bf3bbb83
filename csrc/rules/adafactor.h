// Adafactor (Shazeer and Stern, 2018), as torch.optim.Adafactor defines it. Without
// kScalesParameter it is that of transformers, with scale_parameter and relative_step off.
#pragma once

#include "rules/passes.h"

namespace fo {

struct Adafactor {
  enum Option {
    kBeta2Decay = kFirstOwnOption,
    kEps1,  // negative for the form's own default
    kEps2,
    kThreshold,
    kWeightDecay,
    kScalesParameter,
  };
  enum Buffer { kRowVariance, kColumnVariance, kVariance };

  static constexpr int kStates = 3;
  static FO_INLINE constexpr bool is_signed(int) { return false; }
  static FO_INLINE constexpr Encoding encoding_of(int k, Encoding wanted) {
    return k == kVariance ? wanted : Encoding::kPlain;
  }

  template <class Real>
  struct Scalars {
    Real share, rest;  // of the new square, and of the old variance
    Real rate, decay, threshold, least_scale;
    Real added;  // to each squared gradient, in transformers' form
    Real least;  // of the root of a variance, in torch's form
    Real most_inverse;
    bool scales;
  };

  template <class Real>
  static FO_INLINE Scalars<Real> derive(const double* option, u64 step) {
    const bool scales = option[kScalesParameter] != 0;
    const double count = static_cast<double>(step);
    constexpr double kMachineEpsilon = kSame<Real, double> ? 0x1p-52 : 0x1p-23;
    const double eps = option[kEps1] >= 0 ? option[kEps1] : scales ? kMachineEpsilon : 1e-30;
    Scalars<Real> s{};
    const double share = Math<double>::pow(count, option[kBeta2Decay]);
    s.share = share;
    s.rest = 1 - share;
    s.rate = scales ? minimum(option[kLr], 1 / sqrt(count)) : option[kLr];
    s.decay = option[kLr] * option[kWeightDecay];
    s.threshold = option[kThreshold];
    s.least_scale = option[kEps2];
    s.added = scales ? 0 : eps;
    s.least = scales ? eps : 0;
    s.most_inverse = scales ? 1 / eps : infinity();
    s.scales = scales;
    return s;
  }
};

namespace adafactor {

template <class Real>
using Scalars = Adafactor::Scalars<Real>;

inline constexpr Space kTensor = Space::kTensor, kRows = Space::kRows, kColumns = Space::kColumns;
FO_INLINE constexpr Slot kept(Space space) { return {Slot::kKept, space, 0}; }
FO_INLINE constexpr Slot stored(Space space) {
  return {Slot::kStored, space,
          space == kRows ? Adafactor::kRowVariance : Adafactor::kColumnVariance};
}
FO_INLINE constexpr Slot length(int axis) { return {Slot::kLength, kTensor, axis}; }
FO_INLINE constexpr Slot sum_of_rows() { return {Slot::kSum, Space::kMatrices, 0}; }

// As torch.lerp does, it goes from the nearer end, or a small square would cancel to nothing.
template <class V, class Real>
FO_INLINE V advance(const Scalars<Real>& s, V variance, V square) {
  const V target = square + s.added, gap = target - variance;
  return s.share < Real{0.5} ? variance + s.share * gap : target - s.rest * gap;
}

// `in` starts with the old variance, the sum of the squared gradients, and their number.
template <class Real>
FO_INLINE double advance_line(const Scalars<Real>& s, const double* in) {
  return advance(s, in[0], in[1] / maximum(in[2], 1.0));
}

// `in` starts with the factors of the row and of the column.
template <class V, class Real>
FO_INLINE V factored_update(const Scalars<Real>& s, V g, const V* in) {
  return g * minimum(in[0] * in[1], splat<V>(s.most_inverse));
}

template <class V, class Real>
FO_INLINE V plain_update(const Scalars<Real>& s, V g, V& variance) {
  variance = advance(s, variance, g * g);
  return g / maximum(sqrt(variance), splat<V>(s.least));
}

// The passes of a tensor with two dimensions or more, in order.

struct SumSquares : OverGrid<Adafactor, kGradient | kWeights, WeightVariants> {
  FO_SLOTS(kOutputs, output, squares(kRows), squares(kColumns), squares(kTensor))
  FO_APPLY(const Scalars<Real>&, V& p, V g, V*, const V*, V* out) {
    out[0] = out[1] = g;
    out[2] = p;
  }
};

struct SumRows : OverSide<Adafactor, kRows> {
  FO_SLOTS(kInputs, input, stored(kRows), squares(kRows), length(2))
  FO_SLOTS(kOutputs, output, sum_of_rows())
  FO_APPLY(const Scalars<Real>& s, V&, V, V*, const V* in, V* out) { out[0] = advance_line(s, in); }
};

struct AdvanceRows : OverSide<Adafactor, kRows> {
  FO_SLOTS(kInputs, input, stored(kRows), squares(kRows), length(2), sum_of_rows(), length(1))
  FO_SLOTS(kOutputs, output, stored(kRows), kept(kRows))
  FO_APPLY(const Scalars<Real>& s, V&, V, V*, const V* in, V* out) {
    out[0] = advance_line(s, in);
    out[1] = sqrt(maximum<double>(in[3] / in[4], s.least) / out[0]);
  }
};

struct AdvanceColumns : OverSide<Adafactor, kColumns> {
  FO_SLOTS(kInputs, input, stored(kColumns), squares(kColumns), length(1))
  FO_SLOTS(kOutputs, output, stored(kColumns), kept(kColumns))
  FO_APPLY(const Scalars<Real>& s, V&, V, V*, const V* in, V* out) {
    out[0] = advance_line(s, in);
    out[1] = 1 / sqrt(out[0]);
  }
};

using GradientVariants = List<Uniform<DType::kFloat32>, Uniform<DType::kBFloat16>,
                              AnyFormats<float, false>, AnyFormats<double, false>>;

struct MeasureMatrix : OverGrid<Adafactor, kGradient, GradientVariants> {
  FO_SLOTS(kInputs, input, kept(kRows), kept(kColumns))
  FO_SLOTS(kOutputs, output, squares(kTensor, 1))
  FO_APPLY(const Scalars<Real>& s, V&, V g, V*, const V* in, V* out) {
    out[0] = factored_update(s, g, in);
  }
};

struct FindRate : OverTensor<Adafactor> {
  FO_SLOTS(kInputs, input, squares(kTensor), squares(kTensor, 1), length(0), length(1), length(2))
  template <class Real>
  static FO_INLINE void apply(Scalars<Real>& s, const double* in, double*) {
    const double size = in[2] * in[3] * in[4];
    const double scale = s.scales ? maximum<double>(sqrt(in[0] / size), s.least_scale) : 1;
    s.rate = s.rate * scale / maximum(sqrt(in[1] / size) / s.threshold, 1.0);
  }
};

struct MoveMatrix : OverElements<Adafactor, kGradient | kWeights, kWeights, WeightVariants> {
  FO_SLOTS(kInputs, input, kept(kRows), kept(kColumns))
  FO_APPLY(const Scalars<Real>& s, V& p, V g, V*, const V* in, V*) {
    p -= add_decay(s.rate * factored_update(s, g, in), s.decay, p);
  }
};

// Those of a vector, on either side of FindRate.

inline constexpr u16 kOfVector = kGradient | kWeights | buffer_role(Adafactor::kVariance);

struct MeasureVector : OverElements<Adafactor, kOfVector, 0, FewVariants> {
  FO_SLOTS(kOutputs, output, squares(kTensor), squares(kTensor, 1))
  FO_APPLY(const Scalars<Real>& s, V& p, V g, V* state, const V*, V* out) {
    out[0] = p;
    out[1] = plain_update(s, g, state[Adafactor::kVariance]);
  }
};

struct MoveVector : OverElements<Adafactor, kOfVector, kOfVector & ~kGradient, FewVariants> {
  FO_APPLY(const Scalars<Real>& s, V& p, V g, V* state, const V*, V*) {
    p -= add_decay(s.rate * plain_update(s, g, state[Adafactor::kVariance]), s.decay, p);
  }
};

// Those of a stack of 1 by 1 matrices, such as a pointwise filter. Each element is its own row and
// its own column, so the two variances are like any other buffers.

inline constexpr u16 kOfNumbers = kGradient | kWeights | buffer_roles(2);
using NumberVariants = List<Fixed<DType::kFloat32>, Fixed<DType::kBFloat16>,
                            Fixed<DType::kBFloat16, Encoding::kPlain, Rounding::kStochastic>,
                            AnyFormats<float, true>, AnyFormats<double, false>>;

template <class V, class Real>
FO_INLINE V update_of_number(const Scalars<Real>& s, V g, V* state) {
  const V row = state[Adafactor::kRowVariance] = advance(s, state[Adafactor::kRowVariance], g * g);
  const V column = state[Adafactor::kColumnVariance] =
      advance(s, state[Adafactor::kColumnVariance], g * g);
  const V factors[] = {sqrt(maximum(s.least / row, splat<V>(Real{1}))), 1 / sqrt(column)};
  return factored_update(s, g, factors);
}

struct MeasureNumbers : OverElements<Adafactor, kOfNumbers, 0, NumberVariants> {
  FO_SLOTS(kOutputs, output, squares(kTensor), squares(kTensor, 1))
  FO_APPLY(const Scalars<Real>& s, V& p, V g, V* state, const V*, V* out) {
    out[0] = p;
    out[1] = update_of_number(s, g, state);
  }
};

struct MoveNumbers : OverElements<Adafactor, kOfNumbers, kOfNumbers & ~kGradient, NumberVariants> {
  FO_APPLY(const Scalars<Real>& s, V& p, V g, V* state, const V*, V*) {
    p -= add_decay(s.rate * update_of_number(s, g, state), s.decay, p);
  }
};

using MatrixStages =
    StagesOf<Adafactor, SumSquares, AddOverRanks, SumRows, AddOverRanks, AdvanceRows,
             AdvanceColumns, MeasureMatrix, AddOverRanks, FindRate, MoveMatrix>;

// A vector's sums travel with a matrix's last ones, so they need no collective of their own.
using VectorStages = StagesOf<Adafactor, AddOverRanks, AddOverRanks, MeasureVector, AddOverRanks,
                              FindRate, MoveVector>;

// Only for a tensor that is not sharded.
using NumberStages = StagesOf<Adafactor, MeasureNumbers, FindRate, MoveNumbers>;

}  // namespace adafactor

}  // namespace fo
