#include "engine/list_passes.h"

namespace fo {
namespace {

Jobs jobs_for(const Worklist& work, int pass) {
  Jobs jobs;
  for (const auto& [program, batch] : work.entries) {
    jobs.push_back({work.backend->pass_kernel(pass, batch.formats), &batch});
  }
  return jobs;
}

}  // namespace

void take_norm(Worklist& work, const NormArgs& args, Scope scope) {
  const int pass = args.order == 2 ? kPassIndex<L2Norm> : kPassIndex<AnyNorm>;
  work.backend->reduce(jobs_for(work, pass), &args, scope);
}

void scale(Worklist& work, const Scale::Args& args) {
  work.backend->run(jobs_for(work, kPassIndex<Scale>), &args);
}

void transcode(Worklist& work, const Transcode::Args& args) {
  work.backend->run(jobs_for(work, kPassIndex<Transcode>), &args);
}

}  // namespace fo
