#include "engine/restarts.h"

#include <algorithm>
#include <cmath>

namespace fo {
namespace {

// A gain is the most that a singular value is multiplied by. These limits admit three rounds of
// torch's coefficients in a stretch, and six in all. tests/optimizers/test_muon_accuracy.py holds
// them to ill-conditioned matrices.
constexpr int kLongestStretch = 3;
constexpr double kMostGainOfStretch = 42, kMostGainInAll = 2048;
constexpr double kLargestSingularValue = 2.1;
// After a gentler first round the usual form is the more accurate on a matrix of rank 1, because it
// rounds small changes away.
constexpr double kLeastFirstGain = 3;
// What rounding may add to the largest singular value in one round.
constexpr double kHeadroom = 1.01;

struct Effect {
  double gain, largest;
};

// On the singular values from 0 to `largest`.
Effect effect_of(const Round& round, double largest) {
  constexpr int kSamples = 256;
  const auto [a, b, c] = round;
  Effect effect{0, 0};
  for (int sample = 0; sample <= kSamples; ++sample) {
    const double x = largest * sample / kSamples, factor = a + x * x * (b + x * x * c);
    if (!(factor > 0)) return {INFINITY, INFINITY};
    effect = {std::max(effect.gain, factor), std::max(effect.largest, x * factor)};
  }
  return effect;
}

}  // namespace

std::vector<int> stable_stretches(const std::vector<Round>& rounds) {
  if (rounds.empty() || rounds[0][0] < kLeastFirstGain) return {};
  std::vector<double> gains;
  double largest = 1, gain_in_all = 1;
  for (const Round& round : rounds) {
    const Effect effect = effect_of(round, largest * kHeadroom);
    largest = effect.largest;
    gain_in_all *= gains.emplace_back(effect.gain);
    const bool shrinks = largest < 0.25;  // towards where float16 has few digits
    if (shrinks || largest > kLargestSingularValue || effect.gain > kMostGainOfStretch ||
        gain_in_all > kMostGainInAll) {
      return {};
    }
  }

  // From the end, because the errors of the first stretch are magnified by all the others.
  std::vector<int> stretches;
  double gain = INFINITY;
  for (auto next = gains.rbegin(); next != gains.rend(); ++next) {
    if ((gain *= *next) > kMostGainOfStretch || stretches.front() == kLongestStretch) {
      stretches.insert(stretches.begin(), 0);
      gain = *next;
    }
    ++stretches.front();
  }
  return stretches;
}

}  // namespace fo
