#include "engine/newton_schulz.h"

#include <algorithm>

#include "engine/restarts.h"

namespace fo {
namespace {

// Below this side, launches take the time, and the Gram form has more of them.
constexpr i64 kLeastSideForGram = 128;

// These put the largest values that stable_stretches() admits near the top of float16's range, so
// that few of the others are subnormal.
constexpr float kScaleOfX = 1 << 13, kScaleOfR = 1 << 10;

// cuBLAS's fastest kernels want each matrix at a multiple of 256 bytes.
i64 stride_for(i64 rows, i64 columns) { return (rows * columns + 127) / 128 * 128; }

// In products of two squares. `aspect` is the long side over the short one.
double cost_of(const std::vector<int>& stretches, double aspect, double of_symmetric) {
  double cost = 0;
  for (const int length : stretches) cost += of_symmetric * (aspect + 4 * length - 3) + aspect;
  return cost;
}

}  // namespace

NewtonSchulz::NewtonSchulz(i64 rows, i64 columns, const std::vector<Round>& rounds,
                           const Multiplier& multiplier)
    : rows_(rows), columns_(columns), rounds_(rounds), stretches_(rounds.size(), 1) {
  if (side() < kLeastSideForGram || !multiplier.suits_float16()) return;
  // The choice must not depend on how many matrices one rank or one wave happens to have.
  constexpr i64 kMany = 1000;
  const double of_symmetric = multiplier.cost_of_symmetric(kMany, side()) / kMany;
  const double aspect = static_cast<double>(std::max(rows, columns)) / side();
  const std::vector<int> stable = stable_stretches(rounds);
  is_gram_form_ = !stable.empty() &&
                  cost_of(stable, aspect, of_symmetric) < cost_of(stretches_, aspect, of_symmetric);
  if (is_gram_form_) stretches_ = stable;
}

float NewtonSchulz::scale() const { return is_gram_form_ ? kScaleOfX : 1; }

// Until the next X is written, its memory holds all the squares but the one that multiplies X.
i64 NewtonSchulz::elements_of_each_x() const {
  return std::max(stride_for(rows_, columns_),
                  (is_gram_form_ ? 3 : 1) * stride_for(side(), side()));
}

i64 NewtonSchulz::bytes_each() const {
  return (2 * elements_of_each_x() + stride_for(side(), side())) * size_of(dtype());
}

void NewtonSchulz::place(void* workspace, i64 count, Multiplier& multiplier) {
  const auto stack = [&](int position, i64 rows, i64 columns) {
    u16* data = static_cast<u16*>(workspace) + position * count * elements_of_each_x();
    return Stack{data, dtype(), count, rows, columns, stride_for(rows, columns)};
  };
  input_ = output_ = stack(0, rows_, columns_);
  Stack next = stack(1, rows_, columns_);
  const Round* round = rounds_.data();
  for (const int length : stretches_) {
    add_stretch(round, length, output_, next, stack(2, side(), side()));
    std::swap(output_, next);
    round += length;
  }
  for (const auto& operation : operations_) {
    if (const Product* product = std::get_if<Product>(&operation)) multiplier.plan(*product);
  }
}

void NewtonSchulz::add_stretch(const Round* rounds, int length, const Stack& x, const Stack& next,
                               const Stack& square) {
  const bool is_wide = rows_ <= columns_;
  const auto square_in_next = [&](int position) {
    Stack borrowed = square;
    borrowed.data = static_cast<u16*>(next.data) + position * square.count * square.stride;
    return borrowed;
  };
  const auto symmetric = [&](Stack out, Stack left, Stack right, Stack addend, float alpha,
                             float beta) {
    operations_.push_back(Product{out, left, right, addend, alpha, beta, true});
  };
  // out = (a + factor) of, from the side that X is multiplied from.
  const auto apply = [&](Stack out, float a, Stack factor, Stack of, bool is_symmetric) {
    operations_.push_back(
        Product{out, is_wide ? factor : of, is_wide ? of : factor, of, 1, a, is_symmetric});
  };

  // Q and the spare change places in each round after the first, and Q must end in `square`.
  const Stack r = square_in_next(0);
  Stack q = square, spare = square_in_next(1);
  if (length % 2 == 0) std::swap(q, spare);
  const float of_r = is_gram_form_ ? kScaleOfR : 1;
  symmetric(r, is_wide ? x : x.transpose(), is_wide ? x.transpose() : x, r,
            of_r / (scale() * scale()), 0);
  for (int index = 0; index < length; ++index) {
    const auto [a, b, c] = rounds[index];
    const Stack z = index == 0 ? q : square_in_next(2);
    symmetric(z, r, r, r, c / (of_r * of_r), b / of_r);
    if (index + 1 < length) {
      symmetric(spare, r, z, r, 1, a);
      symmetric(r, z, spare, spare, 1, a);
    }
    if (index > 0) {
      apply(spare, a, z, q, true);
      std::swap(q, spare);
    } else if (length > 1) {
      operations_.push_back(DiagonalSum{q, a});
    }
  }
  apply(next, length > 1 ? 0 : rounds[0][0], q, x, false);
}

void NewtonSchulz::run(Multiplier& multiplier) const {
  for (const auto& operation : operations_) {
    if (const DiagonalSum* sum = std::get_if<DiagonalSum>(&operation)) {
      multiplier.add_to_diagonal(sum->square, sum->term);
    } else {
      multiplier.multiply(std::get<Product>(operation));
    }
  }
}

}  // namespace fo
