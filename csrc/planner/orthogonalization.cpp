#include "planner/orthogonalization.h"

#include "engine/executor.h"
#include "engine/programs.h"
#include "planner/group_options.h"
#include "torch/libraries.h"

namespace fo {

void Orthogonalization::add(py::handle direction, py::handle group, bool applies_gain) {
  static const Program program = program_of(iteration::OwnersStages{});
  View view;
  if (!try_view(direction, view) || view.dtype != DType::kBFloat16 || !is_row_major(view)) {
    throw py::type_error("a direction must be a contiguous bfloat16 tensor");
  }
  const GroupOptions given(schema_, group, defaults_, 0, GroupOptions::kWithoutWaiting);
  if (!given.matrix_options()) throw py::value_error("the group has opted out of Muon");
  Options options = given.for_device(view.device, *this);
  options[kLr] = Number::of(1);
  if (!applies_gain) options[Iteration::kAdjustment] = Number::of(Iteration::kNoGain);

  const Formats formats{view.dtype, view.dtype};
  Worklist& work = work_on(view.device);
  Operands& tensor = work.add(&program, formats, 0);
  tensor.arrays[kOutput] = view.data;
  tensor.size = view.size;
  tensor.options = work.add_options(options);
  work.matrices.emplace_back(view, given.matrix_options(), Matrices::Needs{});
  hold(direction);
}

void Orthogonalization::run() {
  GradientScaling scaling{};
  scaling.loss_scale = Number::of(1);
  std::deque<Executor> executors;
  for (Worklist& work : worklists_) {
    executors.emplace_back(work, std::make_unique<OneWindow>(*work.backend),
                           multiplier_for(work.device), Executor::Wishes{});
  }
  for_each_worklist([&](std::size_t at) {
    executors[at].prepare(scaling);
    executors[at].update({});
  });
}

}  // namespace fo
