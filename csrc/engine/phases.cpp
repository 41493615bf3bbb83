#include "engine/phases.h"

#include <array>

namespace fo {
namespace {

constexpr int kNoPass = -1;

struct RulePasses {
  int measure;
  int update;
};

template <class Rule>
constexpr RulePasses passes_of_rule() {
  if constexpr (Rule::kMeasures) {
    return {kPassIndex<Measure<Rule>>, kPassIndex<Update<Rule>>};
  } else {
    return {kNoPass, kPassIndex<Update<Rule>>};
  }
}

template <class... Rule>
constexpr std::array<RulePasses, kRules> passes_by_rule(List<Rule...>) {
  return {passes_of_rule<Rule>()...};
}

constexpr auto kRulePasses = passes_by_rule(Rules{});

Jobs everything(const Worklist& work, int pass) {
  Jobs jobs;
  for (const Worklist::Entry& entry : work.entries) jobs.push_back({pass, &entry.batch});
  return jobs;
}

}  // namespace

void take_norm(Worklist& work, const NormArgs& args, Scope scope) {
  const int pass = args.order == 2 ? kPassIndex<L2Norm> : kPassIndex<AnyNorm>;
  work.backend->reduce(everything(work, pass), &args, scope);
}

void scale(Worklist& work, const Scale::Args& args) {
  work.backend->run(everything(work, kPassIndex<Scale>), &args);
}

void transcode(Worklist& work, const Transcode::Args& args) {
  work.backend->run(everything(work, kPassIndex<Transcode>), &args);
}

Jobs prepare_jobs(const std::vector<Worklist::Entry>& entries) {
  Jobs jobs;
  for (const auto& [rule, batch] : entries) jobs.push_back({rule, &batch});
  return jobs;
}

Jobs update_jobs(const std::vector<Worklist::Entry>& entries) {
  Jobs jobs;
  for (const auto& [rule, batch] : entries) jobs.push_back({kRulePasses[rule].update, &batch});
  return jobs;
}

Updater::Updater(Worklist& work, const Guard& guard, float* ratios)
    : work_(work),
      args_{guard, work.backend->workspace(work.origins.size() * kSlotBytes), ratios},
      prepares_(prepare_jobs(work.entries)),
      updates_(update_jobs(work.entries)) {
  for (const auto& [rule, batch] : work.entries) {
    if (const int pass = kRulePasses[rule].measure; pass != kNoPass) {
      measures_.push_back({pass, &batch});
    }
  }
  if (!measures_.empty()) work.backend->reserve(measures_);
}

void Updater::run() {
  work_.backend->prepare(prepares_, &args_, work_.options);
  if (!measures_.empty()) work_.backend->reduce(measures_, &args_, Scope::kEachTensor);
  work_.backend->run(updates_, &args_);
}

}  // namespace fo
