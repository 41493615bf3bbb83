#include "engine/phases.h"

#include <array>

namespace fo {
namespace {

constexpr int kNoPass = -1;

struct RulePasses {
  int measure;
  int adapt;
  int update;
};

template <class Rule>
constexpr RulePasses passes_of_rule() {
  if constexpr (Rule::kMeasures) {
    return {kPassIndex<Measure<Rule>>, kPassIndex<Adapt<Rule>>, kPassIndex<Update<Rule>>};
  } else {
    return {kNoPass, kNoPass, kPassIndex<Update<Rule>>};
  }
}

template <class... Rule>
constexpr std::array<RulePasses, sizeof...(Rule)> passes_by_rule(List<Rule...>) {
  return {passes_of_rule<Rule>()...};
}

RulePasses passes_of(int rule) {
  static constexpr auto kOfPlainRules = passes_by_rule(PlainRules{});
  return rule == kTraced ? RulePasses{kNoPass, kNoPass, kTraced} : kOfPlainRules[rule];
}

bool is_plain(int rule) { return rule != kRuleIndex<Muon>; }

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
  for (const auto& [rule, batch] : entries) {
    if (is_plain(rule)) jobs.push_back({rule, &batch});
  }
  return jobs;
}

Jobs update_jobs(const std::vector<Worklist::Entry>& entries) {
  Jobs jobs = prepare_jobs(entries);
  for (Job& job : jobs) job.kernel = passes_of(job.kernel).update;
  return jobs;
}

Updater::Updater(Worklist& work, const GradientScaling& scaling, float* ratios, double* sums,
                 std::unique_ptr<Multiplier> multiplier)
    : work_(work),
      args_{scaling, work.backend->workspace(work.origins.size() * work.scalars_bytes),
            work.scalars_bytes, ratios, sums},
      prepares_(prepare_jobs(work.entries)),
      updates_(update_jobs(work.entries)) {
  for (const auto& [rule, batch] : prepares_) {
    const RulePasses passes = passes_of(rule);
    if (passes.measure == kNoPass) continue;
    measures_.push_back({passes.measure, batch});
    if (!sums) continue;
    adapt_pass_ = passes.adapt;
    for (const Operands& tensor : batch->tensors) {
      emptied_.tensors.push_back({{}, 0, tensor.tensor_index, 0, nullptr, nullptr});
    }
  }
  if (!measures_.empty()) work.backend->reserve(measures_);
  if (multiplier) muon_.emplace(work, args_, std::move(multiplier));
}

void Updater::measure() {
  work_.backend->prepare(prepares_, &args_, work_.options);
  if (!measures_.empty()) work_.backend->reduce(measures_, &args_, Scope::kEachTensor);
}

void Updater::update() {
  if (!emptied_.tensors.empty()) {
    work_.backend->reduce({{adapt_pass_, &emptied_}}, &args_, Scope::kEachTensor);
  }
  work_.backend->run(updates_, &args_);
  if (muon_) muon_->run();
}

}  // namespace fo
