// The part of a step that runs once for the whole optimizer: it decides whether the gradients' norm
// is a spike, and counts the skipped steps.
#pragma once

#include "passes/prepare.h"

namespace fo {

// How many finite norms are remembered, and how many of them it takes to judge another.
inline constexpr int kNormsRemembered = 128, kNormsToJudgeBy = 64;

// The values of JudgeArgs::verdict, of which any but 0 skips the step.
inline constexpr float kOverflow = 1, kSpike = 2;

struct JudgeArgs {
  GradientScaling scaling;
  i64* skipped_steps;  // two counts: in all, and in a row
  // The rest is used only if `verdict` is not null. The history may be null. It starts with the
  // oldest norm, and has NaN where there is none yet.
  float* history;
  double deviations;
  // A trainer may have measured the gradients before it clipped them, so these two can differ from
  // those in `scaling`. Clipping by value even makes an infinite gradient finite.
  Number norm, loss_scale;
  float* verdict;
};

// Whether `norm` is a spike among the norms of the history, which it then joins.
FO_INLINE bool is_spike(float norm, float* history, double deviations) {
  double sum = 0, squares = 0;
  int count = 0;
  FO_UNROLL_ON_GPU
  for (int i = 0; i < kNormsRemembered; ++i) {
    const bool is_known = !any_nonfinite(history[i]);
    sum += is_known ? history[i] : 0;
    count += is_known;
  }
  const double mean = sum / count;
  FO_UNROLL_ON_GPU
  for (int i = 0; i < kNormsRemembered; ++i) {
    const double gap = any_nonfinite(history[i]) ? 0 : history[i] - mean;
    squares += gap * gap;
    history[i] = i + 1 < kNormsRemembered ? history[i + 1] : norm;
  }
  return count >= kNormsToJudgeBy && norm > mean + deviations * sqrt(squares / (count - 1));
}

FO_INLINE void judge(const JudgeArgs& args) {
  float verdict = args.scaling.skips() ? kOverflow : 0;
  if (args.verdict) {
    // In float32, as the history is. Then no norm exceeds the mean of its equals.
    const float norm = static_cast<float>(read(args.norm) / read(args.loss_scale));
    if (any_nonfinite(norm)) verdict = kOverflow;
    if (verdict == 0 && args.history && is_spike(norm, args.history, args.deviations)) {
      verdict = kSpike;
    }
    *args.verdict = verdict;
  }
  args.skipped_steps[0] += verdict != 0;
  args.skipped_steps[1] = verdict != 0 ? args.skipped_steps[1] + 1 : 0;
}

}  // namespace fo
