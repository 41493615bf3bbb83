#include "engine/newton_schulz.h"

#include <algorithm>

namespace fo {
namespace {

// cuBLAS's fastest kernels want each matrix at a multiple of 256 bytes.
i64 stride_for(i64 rows, i64 columns) { return (rows * columns + 127) / 128 * 128; }

}  // namespace

i64 NewtonSchulz::bytes_for(i64 rows, i64 columns) {
  const i64 side = std::min(rows, columns);
  return 2 * (stride_for(rows, columns) + stride_for(side, side)) * i64{sizeof(u16)};
}

NewtonSchulz::NewtonSchulz(void* workspace, i64 count, i64 rows, i64 columns, Polynomial polynomial)
    : polynomial_(polynomial) {
  const auto take = [&](i64 height, i64 width) {
    const Stack stack{workspace, count, height, width, stride_for(height, width)};
    workspace = matrix(stack, count);
    return stack;
  };
  const i64 side = std::min(rows, columns);
  for (Stack& x : x_) x = take(rows, columns);
  gram_ = take(side, side);
  factor_ = take(side, side);
}

void NewtonSchulz::plan(Multiplier& multiplier) const {
  if (rounds() == 0) return;
  for (const Product& product : products_of(0)) multiplier.plan(product);
}

void NewtonSchulz::run(Multiplier& multiplier) const {
  for (int round = 0; round < rounds(); ++round) {
    for (const Product& product : products_of(round)) multiplier.multiply(product);
  }
}

std::array<Product, 3> NewtonSchulz::products_of(int round) const {
  const Stack &x = x_[round % 2], &next = x_[1 - round % 2], across = x.transpose();
  const bool is_wide = x.rows <= x.columns;
  return {{{gram_, is_wide ? x : across, is_wide ? across : x, gram_, 1, 0},
           {factor_, gram_, gram_, gram_, polynomial_.c, polynomial_.b},
           {next, is_wide ? factor_ : x, is_wide ? x : factor_, x, 1, polynomial_.a}}};
}

}  // namespace fo
