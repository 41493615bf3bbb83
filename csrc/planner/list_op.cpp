#include "planner/list_op.h"

#include "engine/list_passes.h"
#include "engine/noise.h"
#include "torch/libraries.h"
#include "torch/tensor_impl_probe.h"

namespace fo {

ListOp::ListOp(const py::list& inputs, const py::list& outputs, py::handle resolve, int threads)
    : Call(threads, inputs.size(), 0) {
  // Copies, which hold the tensors and which no Python code can change.
  const py::tuple sources(inputs), targets = outputs.is(inputs) ? sources : py::tuple(outputs);
  hold(sources);
  hold(targets);
  const std::size_t count = sources.size();
  if (targets.size() != count) throw py::value_error("each input needs an output");
  PyObject** items = PySequence_Fast_ITEMS(sources.ptr());
  std::vector<py::handle> ahead;
  for (u32 index = 0; index < count; ++index) {
    if (index % kPrefetchBatch == 0) {
      ahead.assign(items + index, items + std::min(index + kPrefetchBatch, count));
      prefetch_tensors(ahead);
    }
    if (try_add(items[index], PyTuple_GET_ITEM(targets.ptr(), index), index)) continue;
    const py::tuple resolved = resolve(index);
    hold(resolved);
    if (!try_add(resolved[0], resolved[1], index)) {
      throw py::type_error("the kernels cannot take tensor " + std::to_string(index));
    }
  }
}

bool ListOp::try_add(py::handle input, py::handle output, u32 index) {
  // Neither a norm nor scaling in place depends on the sign.
  const bool in_place = input.is(output);
  if (!in_place && (is_negated(input) || is_negated(output))) return false;
  View from, other;
  if (!try_view_floats(input, from) || !is_dense(from)) return false;
  if (!in_place && !(try_view_floats(output, other) && is_laid_out_like(other, from))) return false;
  const View& to = in_place ? from : other;

  if (!latest_ || latest_->device != from.device) latest_ = &work_on(from.device);
  Operands& operands = latest_->add(nullptr, {from.dtype, to.dtype}, index);
  operands.arrays[kInput] = from.data;
  operands.arrays[kOutput] = to.data;
  operands.size = from.size;
  return true;
}

void ListOp::scale(py::handle factor, const py::list& flags) {
  std::vector<Scale::Args> args;
  for (const Worklist& work : worklists_) {
    void* flag =
        flags.empty() ? nullptr : result_memory(flags[args.size()], work.device, sizeof(bool));
    args.push_back({number(factor, work.device), static_cast<bool*>(flag)});
  }
  for_each_worklist([&](std::size_t at) { fo::scale(worklists_[at], args[at]); });
}

void ListOp::add_noise(py::handle deviation, const std::vector<u64>& seeds) {
  std::vector<NoiseAdder> adders;
  for (Worklist& work : worklists_) {
    adders.emplace_back(work, number(deviation, work.device),
                        normal_source_for(work.device, seeds.at(adders.size())));
  }
  for_each_worklist([&](std::size_t at) { adders[at].run(); });
}

}  // namespace fo
