#include "engine/executor.h"

#include <utility>

#include "passes/rule_pass.h"

namespace fo {

Executor::Executor(Worklist& work, std::unique_ptr<Windows> windows,
                   std::unique_ptr<Multiplier> multiplier, const Wishes& wishes)
    : work_(work), multiplier_(std::move(multiplier)), windows_(std::move(windows)) {
  if (multiplier_) waves_ = make_waves(work, *multiplier_, windows_->cuts_tensors());
  make_records();
  make_sides(wishes);
  for (const auto& [program, batch] : work.entries) {
    if (program->iterates) continue;
    for (const Stage& stage : program->stages) {
      add_task(*program, stage, batch, {wishes.exchanges_sums ? stage.turn : 0});
    }
  }
  add_waves();
  if (work.block && work.device.is_cpu() && !wishes.takes_statistics) add_halves();
  windows_->plan(tasks_, args_);
}

void Executor::make_records() {
  Backend& of_state = windows_->backend_of_state();
  bool has_maps = false;
  // Sections read their tensor's count, so they are prepared before it advances.
  for (const auto* entries : {&work_.sections, &work_.entries}) {
    for (const auto& [program, batch] : *entries) {
      prepares_.push_back({program->prepare_kernel(of_state, batch.formats), &batch});
      args_.scalars_bytes = std::max(args_.scalars_bytes, program->scalars_bytes);
      has_maps |= batch.formats.is_scattered;
    }
  }
  args_.whole_tensors = static_cast<u32>(work_.origins.size());
  args_.sides.frame_offset = args_.scalars_bytes;
  args_.scalars_bytes += !work_.frames.empty() * sizeof(Frame) + has_maps * sizeof(IndexMap);
  args_.scalars = of_state.workspace(std::size_t{work_.records()} * args_.scalars_bytes);
}

void Executor::make_sides(const Wishes& wishes) {
  for (const auto& [program, batch] : work_.entries) {
    tensor_slots_ = std::max(tensor_slots_, program->sums[static_cast<int>(Space::kTensor)]);
  }
  if (wishes.takes_statistics) {
    first_statistic_ = tensor_slots_;
    tensor_slots_ += kStatistics;
  }
  work_.place_slots(tensor_slots_);

  Backend& of_state = windows_->backend_of_state();
  Sides& sides = args_.sides;
  sides.tensors = work_.records();
  sides.adds_up = windows_->cuts_tensors();
  if (work_.kept_bytes > 0) sides.kept = static_cast<u8*>(of_state.workspace(work_.kept_bytes));
  if (work_.sums == 0) return;
  sides.sums = wishes.make_sums
                   ? wishes.make_sums(work_.sums)
                   : static_cast<double*>(of_state.workspace(work_.sums * sizeof(double)));
}

void Executor::add_task(const Program& program, const Stage& stage, const Batch& batch, Turn turn) {
  const bool takes_statistics = first_statistic_ && stage.writes & kWeights;
  Task task{turn,
            nullptr,
            &program,
            &stage,
            stage.shape(takes_statistics ? first_statistic_ : std::nullopt),
            {{}, &batch}};
  Backend& backend =
      task.goes_over_elements() ? windows_->backend_for(task) : windows_->backend_of_state();
  const int pass = takes_statistics ? stage.pass_with_statistics : stage.pass;
  task.job.kernel = program.pass_kernel(backend, pass, task.pass.outline, batch.formats);
  if (!task.goes_over_elements()) task.launches = backend.plan(task.job, task.pass, args_.sides);

  // The state of tensors that may be cut up is on the host, so their sums can be cleared here.
  for (const Slot& sum : task.pass.sums) {
    for (std::size_t at = 0; args_.sides.adds_up && at < batch.tensors.size(); ++at) {
      const auto [first, count] = work_.range_of(sum, batch.tensors[at]);
      std::fill_n(args_.sides.sums + first, count, identity_of(sum.fold));
    }
  }
  tasks_.push_back(std::move(task));
}

// Offloaded state travels while the wave before is multiplied. So there a wave moves its weights
// only once the next wave's directions have been made.
void Executor::add_waves() {
  const auto add = [&](const Wave& wave, bool follows_products) {
    for (const Stage& stage : wave.program->stages) {
      if (stage.follows_products != follows_products) continue;
      if (wave.iteration) {
        add_task(*wave.program, stage, wave.batch, {});
      } else if (!stage.is_owners) {
        add_task(*wave.program, stage, wave.batch, {stage.turn, wave.number});
      }
    }
  };
  const Wave* waiting = nullptr;
  for (const Wave& wave : waves_) {
    add(wave, false);
    if (waiting) add(*std::exchange(waiting, nullptr), true);
    if (wave.iteration) tasks_.push_back({{}, &*wave.iteration});
    if (windows_->cuts_tensors() && &wave != &waves_.back()) {
      waiting = &wave;
    } else {
      add(wave, true);
    }
  }
}

void Executor::add_halves() {
  if (work_.route != Route::kResident) return;
  for (const auto& [program, batch] : work_.entries) {
    for (const Operands& tensor : batch.tensors) {
      if (!program->halves || !program->halves->can_take(work_.options[tensor.options])) return;
    }
  }
  for (const auto& [program, batch] : work_.entries) {
    add_task(*program, program->halves->weights, batch, kWeightsTurn);
    add_task(*program, program->halves->state, batch, kStateTurn);
  }
  has_halves_ = true;
}

void Executor::prepare(const GradientScaling& scaling) {
  args_.scaling = scaling;
  Backend& of_state = windows_->backend_of_state();
  of_state.prepare(prepares_, &args_, work_.options);
  if (!work_.shards.empty()) of_state.place_shards(args_, work_.shards);
  if (!work_.frames.empty()) of_state.place_frames(args_, work_.frames);
}

void Executor::update(Turn turn) {
  if (!(turn == Turn{})) windows_->follow_caller();
  for (const Task& task : tasks_) {
    if (!(task.turn == turn)) continue;
    if (task.products) {
      task.products->run(*multiplier_);
    } else if (task.goes_over_elements()) {
      if (task.reads() & kOrthogonalDirections) windows_->follow_caller();
      windows_->run(task);
    } else {
      windows_->backend_of_state().run(task.job, task.pass, task.launches, args_);
    }
  }
}

}  // namespace fo
