// The combinations of formats that get a kernel of their own. A kernel is built once per variant of
// its pass, and one that ignores the formats it is given lets the compiler drop every branch on
// them. Each list ends with variants that take anything.
#pragma once

#include "core/dtype.h"

namespace fo {

template <DType kDType, Encoding kState = Encoding::kPlain, Rounding kRounding = Rounding::kNearest>
struct Fixed {
  using Real = float;
  static constexpr int kParamBytes = size_of(kDType);
  static constexpr int kStateBytes = kState == Encoding::kPlain      ? 4
                                     : kState == Encoding::kBFloat16 ? 2
                                                                     : 1;
  static constexpr bool kMayHaveMaster = kRounding == Rounding::kWithMaster;
  static constexpr bool kMayHaveScales = is_coded(kState);

  static FO_INLINE constexpr Formats formats(Formats given) {
    return {kDType, kDType, kState, kRounding, false, given.iterated};
  }
  static constexpr bool takes(Formats given) { return given == formats(given); }
};

// For a pass that never looks at state.
template <DType kDType>
struct Uniform : Fixed<kDType> {
  static constexpr bool takes(Formats given) {
    return given.input == kDType && given.output == kDType;
  }
};

template <class R, bool kEncoded>
struct AnyFormats {
  using Real = R;
  static constexpr int kParamBytes = sizeof(R), kStateBytes = sizeof(R);
  static constexpr bool kMayHaveMaster = kEncoded;
  static constexpr bool kMayHaveScales = kEncoded;

  static FO_INLINE constexpr Formats formats(Formats given) {
    if (kEncoded) return given;
    return {given.input, given.output, Encoding::kPlain, Rounding::kNearest, false, given.iterated};
  }
  static constexpr bool takes(Formats given) { return given.is_double() == kSame<R, double>; }
};

using OpVariants =
    List<Uniform<DType::kFloat32>, Uniform<DType::kBFloat16>, Uniform<DType::kFloat16>,
         AnyFormats<float, false>, AnyFormats<double, false>>;

using StepVariants = List<Fixed<DType::kFloat32>,                                               //
                          Fixed<DType::kFloat32, Encoding::kBFloat16>,                          //
                          Fixed<DType::kFloat32, Encoding::kInt8>,                              //
                          Fixed<DType::kFloat16>,                                               //
                          Fixed<DType::kBFloat16>,                                              //
                          Fixed<DType::kBFloat16, Encoding::kBFloat16>,                         //
                          Fixed<DType::kBFloat16, Encoding::kPlain, Rounding::kWithMaster>,     //
                          Fixed<DType::kBFloat16, Encoding::kBFloat16, Rounding::kWithMaster>,  //
                          Fixed<DType::kBFloat16, Encoding::kInt8, Rounding::kWithMaster>,      //
                          Fixed<DType::kBFloat16, Encoding::kBFloat16, Rounding::kStochastic>,  //
                          Fixed<DType::kBFloat16, Encoding::kInt8, Rounding::kStochastic>,      //
                          Fixed<DType::kBFloat16, Encoding::kInt4, Rounding::kWithMaster>,      //
                          Fixed<DType::kBFloat16, Encoding::kInt4, Rounding::kStochastic>,      //
                          AnyFormats<float, true>, AnyFormats<double, false>>;

// In place of those, for a rarer pass, as one with statistics is. More would swell the wheel.
using CommonVariants = List<Fixed<DType::kFloat32>,                                            //
                            Fixed<DType::kBFloat16, Encoding::kPlain, Rounding::kWithMaster>,  //
                            Fixed<DType::kBFloat16, Encoding::kInt8, Rounding::kWithMaster>,   //
                            AnyFormats<float, true>, AnyFormats<double, false>>;

// For a pass that touches the weights and no narrow state.
using WeightVariants = List<Fixed<DType::kFloat32>,                                            //
                            Fixed<DType::kBFloat16>,                                           //
                            Fixed<DType::kBFloat16, Encoding::kPlain, Rounding::kWithMaster>,  //
                            Fixed<DType::kBFloat16, Encoding::kPlain, Rounding::kStochastic>,  //
                            AnyFormats<float, true>, AnyFormats<double, false>>;

// For a pass that has too little to do to be worth more.
using FewVariants = List<AnyFormats<float, true>, AnyFormats<double, false>>;

inline constexpr int kMaxVariants = count_of(StepVariants{});

template <int kIndex, class First, class... Rest>
constexpr auto variant_at(List<First, Rest...>) {
  if constexpr (kIndex == 0) {
    return First{};
  } else {
    return variant_at<kIndex - 1>(List<Rest...>{});
  }
}

// The index of the first variant that takes `formats`.
template <class First, class... Rest>
constexpr int variant_of(Formats formats, List<First, Rest...>) {
  if constexpr (sizeof...(Rest) == 0) {
    return 0;
  } else {
    return First::takes(formats) ? 0 : 1 + variant_of(formats, List<Rest...>{});
  }
}

}  // namespace fo
