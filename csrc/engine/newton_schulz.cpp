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

void NewtonSchulz::run(const Multiplier& multiply) const {
  if (gram_.rows == 0) return;
  const auto [a, b, c, rounds] = polynomial_;
  const bool is_wide = x_[0].rows <= x_[0].columns;
  for (int round = 0; round < rounds; ++round) {
    const Stack &x = x_[round % 2], &next = x_[1 - round % 2];
    const Stack across = x.transpose();
    multiply({gram_, is_wide ? x : across, is_wide ? across : x, gram_, 1, 0});
    multiply({factor_, gram_, gram_, gram_, c, b});
    multiply({next, is_wide ? factor_ : x, is_wide ? x : factor_, x, 1, a});
  }
}

}  // namespace fo
