#include "engine/executor.h"

namespace fo {

Executor::Executor(Worklist& work, std::unique_ptr<Windows> windows, const StepArgs& args,
                   std::unique_ptr<Multiplier> multiplier)
    : work_(work),
      multiplier_(std::move(multiplier)),
      args_(args),
      exchanges_(args.sums || args.sides.sums),
      waves_(multiplier_ ? make_waves(work, *multiplier_, windows->cuts_tensors())
                         : std::vector<Wave>{}),
      windows_(std::move(windows)) {
  Backend& of_state = windows_->backend_of_state();
  const std::size_t tensors = work.tensors_and_sections();
  args_.whole_tensors = static_cast<u32>(work.origins.size());
  args_.scalars_bytes = 0;
  u32 map_bytes = 0;
  for (const auto& [program, batch] : work.entries) {
    if (batch.formats.is_scattered) map_bytes = sizeof(IndexMap);
    args_.scalars_bytes = std::max(args_.scalars_bytes, program->scalars_bytes);
    if (!args_.sums && windows_->cuts_tensors() && program->has(Stage::kSum)) {
      args_.sums = static_cast<double*>(of_state.workspace(tensors * kMaxSums * sizeof(double)));
    }
  }
  if (!work.frames.empty()) make_sides();
  args_.scalars_bytes += map_bytes;
  args_.scalars = of_state.workspace(tensors * args_.scalars_bytes);

  // Sections read their tensor's count, so they are prepared before it advances.
  for (const Wave& wave : waves_) {
    prepares_.push_back({wave.program->prepare_kernel(of_state, wave.plain.formats), &wave.plain});
  }
  for (const auto& [program, batch] : work.entries) {
    prepares_.push_back({program->prepare_kernel(of_state, batch.formats), &batch});
    if (!program->iteration) add_tasks(*program, batch, nullptr);
  }
  for (const Wave& wave : waves_) add_tasks(*wave.program, wave.plain, &wave);
  if (multiplier_ && windows_->cuts_tensors()) overlap_waves();
  windows_->plan(tasks_, args_);
}

void Executor::make_sides() {
  Backend& of_state = windows_->backend_of_state();
  Sides& sides = args_.sides;
  sides.frame_offset = args_.scalars_bytes;
  args_.scalars_bytes += sizeof(Frame);
  sides.kept = static_cast<u8*>(of_state.workspace(work_.kept_bytes));
  if (!sides.sums) {
    sides.sums = static_cast<double*>(of_state.workspace(work_.side_sums * sizeof(double)));
  }
  // The state of tensors that may be cut up is on the host, so their sums can be cleared here.
  if (!(sides.adds_up = windows_->cuts_tensors())) return;
  for (const auto& [program, batch] : work_.entries) {
    for (const Stage& stage : program->stages) {
      for (const Slot& sum : stage.sweep.sums) {
        for (const Operands& tensor : batch.tensors) {
          std::fill_n(sides.sums + tensor.frame->first_sum(sum.space, sum.index),
                      tensor.frame->count(sum.space), identity_of(sum.fold));
        }
      }
    }
  }
}

void Executor::add_tasks(const Program& program, const Batch& batch, const Wave* wave) {
  Backend& of_state = windows_->backend_of_state();
  int turn = wave ? wave->turn : 0;
  for (const Stage& stage : program.stages) {
    if (wave && !wave->iteration && &stage != &program.stages.front()) {
      if (&stage != &program.stages.back()) continue;
      ++turn;
    }
    Task task{&program, &stage, wave ? &wave->batch_for(stage) : &batch, turn};
    if (stage.action == Stage::kSweep) {
      Backend& backend = stage.goes_over_elements() ? windows_->backend_for(task) : of_state;
      task.turn = exchanges_ ? stage.turn : 0;
      task.kernel = program.pass_kernel(backend, stage, batch.formats);
      task.kernel.sweep = &stage.sweep;
      if (!stage.goes_over_elements()) task.reserve_on(backend, batch);
    } else if (stage.goes_over_elements()) {
      task.kernel = program.pass_kernel(windows_->backend_for(task), stage, batch.formats);
    } else if (stage.action == Stage::kIterate) {
      task.iteration = &*wave->iteration;
    } else if (stage.action == Stage::kConclude && args_.sums) {
      Batch& emptied = emptied_.emplace_back(Batch{{DType::kFloat32, DType::kFloat32}, {}});
      for (const Operands& tensor : batch.tensors) {
        emptied.tensors.push_back({{}, 0, tensor.tensor_index, 0, nullptr, nullptr});
      }
      task.batch = &emptied;
      task.kernel = program.pass_kernel(of_state, stage, emptied.formats);
      of_state.reserve({{task.kernel, task.batch}});
    } else {
      if (stage.action == Stage::kExchange && exchanges_) ++turn;
      continue;
    }
    tasks_.push_back(task);
  }
}

// Puts each wave's last task behind the next wave's first ones, whose state then travels while this
// wave is multiplied.
void Executor::overlap_waves() {
  const auto iterates = [](const Task& task) { return task.iteration != nullptr; };
  for (auto at = std::find_if(tasks_.begin(), tasks_.end(), iterates); at != tasks_.end();) {
    const auto next = std::find_if(at + 1, tasks_.end(), iterates);
    if (next != tasks_.end()) std::rotate(at + 1, at + 2, next);
    at = next;
  }
}

void Executor::prepare() {
  Backend& of_state = windows_->backend_of_state();
  of_state.prepare(prepares_, &args_, work_.options);
  if (!work_.shards.empty()) of_state.place_shards(args_, work_.shards);
  if (!work_.frames.empty()) of_state.place_frames(args_, work_.frames);
}

void Executor::update(int turn) {
  if (turn > 0) windows_->follow_caller();
  for (const Task& task : tasks_) {
    if (task.turn == turn) run(task);
  }
}

void Executor::run(const Task& task) {
  if (task.stage->goes_over_elements()) {
    if (task.stage->role_of(kInput) == kScratch) windows_->follow_caller();  // for the products
    windows_->run(task);
  } else if (task.stage->action == Stage::kSweep) {
    task.run_on(windows_->backend_of_state(), *task.batch, args_);
  } else if (task.iteration) {
    task.iteration->run(*multiplier_);
  } else {
    windows_->backend_of_state().reduce({{task.kernel, task.batch}}, &args_, Scope::kEachTensor);
  }
}

}  // namespace fo
