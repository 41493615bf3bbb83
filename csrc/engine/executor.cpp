#include "engine/executor.h"

namespace fo {

Executor::Executor(Worklist& work, std::unique_ptr<Windows> windows, const StepArgs& args,
                   std::unique_ptr<Multiplier> multiplier)
    : work_(work),
      multiplier_(std::move(multiplier)),
      args_(args),
      exchanges_(args.sums != nullptr),
      waves_(make_waves(work)),
      windows_(std::move(windows)) {
  Backend& of_state = windows_->backend_of_state();
  const std::size_t tensors = work.origins.size();
  args_.scalars_bytes = 0;
  for (const auto& [program, batch] : work.entries) {
    args_.scalars_bytes = std::max(args_.scalars_bytes, program->scalars_bytes);
    if (!args_.sums && windows_->cuts_tensors() && program->has(Stage::kSum)) {
      args_.sums = static_cast<double*>(of_state.workspace(tensors * kMaxSums * sizeof(double)));
    }
  }
  args_.scalars = of_state.workspace(tensors * args_.scalars_bytes);

  for (const auto& [program, batch] : work.entries) {
    if (!program->iteration) add_tasks(*program, batch, nullptr);
  }
  for (const Wave& wave : waves_) add_tasks(*wave.program, wave.plain, &wave);
  windows_->plan(tasks_, args_);
}

void Executor::add_tasks(const Program& program, const Batch& batch, const Wave* wave) {
  Backend& of_state = windows_->backend_of_state();
  prepares_.push_back({program.prepare_kernel(of_state, batch.formats), &batch});
  bool is_before_exchange = true;
  for (const Stage& stage : program.stages) {
    Task task{&program, &stage, wave ? &wave->batch_for(stage) : &batch};
    if (stage.goes_over_elements()) {
      task.kernel = program.pass_kernel(windows_->backend_for(task), stage.pass, batch.formats);
    } else if (stage.action == Stage::kIterate) {
      (task.iteration = &wave->iteration)->plan(*multiplier_);
    } else if (stage.action == Stage::kConclude && args_.sums) {
      Batch& emptied = emptied_.emplace_back(Batch{{DType::kFloat32, DType::kFloat32}, {}});
      for (const Operands& tensor : batch.tensors) {
        emptied.tensors.push_back({{}, 0, tensor.tensor_index, 0, nullptr, nullptr});
      }
      task.batch = &emptied;
      task.kernel = program.pass_kernel(of_state, stage.pass, emptied.formats);
      of_state.reserve({{task.kernel, task.batch}});
    } else {
      is_before_exchange &= !(stage.action == Stage::kExchange && exchanges_);
      continue;
    }
    tasks_.insert(is_before_exchange ? tasks_.begin() + before_exchange_++ : tasks_.end(), task);
  }
}

void Executor::prepare() { windows_->backend_of_state().prepare(prepares_, &args_, work_.options); }

void Executor::update() {
  const std::size_t end = done_ < before_exchange_ ? before_exchange_ : tasks_.size();
  while (done_ < end) run(tasks_[done_++]);
}

void Executor::run(const Task& task) {
  if (task.stage->goes_over_elements()) {
    windows_->run(task);
  } else if (task.iteration) {
    task.iteration->run(*multiplier_);
    windows_->follow_caller();
  } else {
    windows_->backend_of_state().reduce({{task.kernel, task.batch}}, &args_, Scope::kEachTensor);
  }
}

}  // namespace fo
