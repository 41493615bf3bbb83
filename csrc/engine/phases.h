// What can be done with one device's worklist. A step is take_norm (if it needs one), then Updater.
#pragma once

#include <optional>

#include "engine/muon.h"
#include "engine/worklist.h"
#include "passes/catalog.h"

namespace fo {

// Of the inputs.
void take_norm(Worklist& work, const NormArgs& args, Scope scope);

void scale(Worklist& work, const Scale::Args& args);

void transcode(Worklist& work, const Transcode::Args& args);

// These two leave Muon's entries out.
Jobs prepare_jobs(const std::vector<Worklist::Entry>& entries);
Jobs update_jobs(const std::vector<Worklist::Entry>& entries);

// Construction allocates and the methods write, so that a step on several devices can do all of the
// first before any of the second.
class Updater {
 public:
  // `multiplier` is given if, and only if, the worklist has matrices.
  Updater(Worklist& work, const GradientScaling& scaling, float* ratios, double* sums,
          std::unique_ptr<Multiplier> multiplier);

  // Between these two, the sums of other ranks may be added to `sums`.
  void measure();
  void update();

 private:
  Worklist& work_;
  StepArgs args_;
  Jobs prepares_, measures_, updates_;
  int adapt_pass_ = 0;
  Batch emptied_{{DType::kFloat32, DType::kFloat32}, {}};
  std::optional<MuonUpdater> muon_;
};

}  // namespace fo
