// Element types, and the combinations of them that get a kernel of their own.
#pragma once

#include "core/portable.h"

namespace fo {

enum class DType : u8 { kFloat32, kBFloat16, kFloat16, kFloat64 };

FO_INLINE constexpr int size_of(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

// How the arrays of one tensor are stored. In a step the input is the gradient and the output is
// the parameter.
struct Formats {
  DType input;
  DType output;

  FO_INLINE constexpr bool is_double() const {
    return input == DType::kFloat64 || output == DType::kFloat64;
  }
  FO_INLINE constexpr DType state() const {
    return is_double() ? DType::kFloat64 : DType::kFloat32;
  }
  FO_INLINE constexpr bool operator==(const Formats& other) const {
    return input == other.input && output == other.output;
  }
};

// A kernel is built once per variant. One that ignores the formats it is given lets the compiler
// drop every branch on them.
template <DType kDType>
struct Uniform {
  using Real = float;
  static FO_INLINE constexpr Formats formats(Formats) { return {kDType, kDType}; }
  static constexpr bool takes(Formats given) { return given == formats(given); }
};

template <class R>
struct AnyFormats {
  using Real = R;
  static FO_INLINE constexpr Formats formats(Formats given) { return given; }
  static constexpr bool takes(Formats given) { return given.is_double() == kSame<R, double>; }
};

using Variants = List<Uniform<DType::kFloat32>, Uniform<DType::kBFloat16>, Uniform<DType::kFloat16>,
                      AnyFormats<float>, AnyFormats<double>>;

inline constexpr int kVariants = count_of(Variants{});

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
