#include "planner/call.h"

#include "cpu/backend.h"
#include "engine/list_passes.h"
#include "engine/overlap.h"
#include "gpu/backend.h"
#include "torch/libraries.h"
#include "torch/tensor_impl_probe.h"

namespace fo {

std::vector<int> Call::devices() const {
  std::vector<int> gpus;
  for (const Worklist& work : worklists_) gpus.push_back(work.device.gpu);
  return gpus;
}

std::optional<std::pair<u32, u32>> Call::overlap(bool with_inputs) const {
  return find_overlap(worklists_, with_inputs);
}

void Call::norm(std::size_t at, double order, bool per_tensor, py::handle out) {
  Worklist& work = worklists_.at(at);
  View view;
  const bool as_double = try_view(out, view) && view.dtype == DType::kFloat64;
  const i64 count = per_tensor ? work.origins.size() : 1;
  void* norms = result_memory(out, work.device, count * (as_double ? 8 : 4));
  const py::gil_scoped_release release;
  take_norm(work, {order, norms, as_double}, per_tensor ? Scope::kEachTensor : Scope::kAllTensors);
}

Number Call::number(py::handle value, Device device) {
  if (!is_tensor(value)) return Number::of(value.cast<double>());
  auto tensor = py::reinterpret_borrow<py::object>(value);
  View view;
  if (is_negated(tensor) || !try_view_floats(tensor, view) ||
      (view.device != device && !view.device.is_cpu())) {
    tensor = copy_as_double(tensor, device);
    if (!try_view(tensor, view)) throw py::type_error("a scalar must be a float or a plain tensor");
  }
  if (view.size != 1) throw py::value_error("a tensor given as a scalar must have one element");
  const Number number = Number::at(view.data, view.dtype);
  if (view.device.is_cpu()) return Number::of(read(number));
  hold(tensor);
  return number;
}

std::unique_ptr<Backend> Call::backend_on(Device device) const {
  if (device.is_cpu()) return cpu::make_backend(threads_);
  admit(device.gpu);
  return gpu::make_backend(device.gpu, current_stream(device.gpu));
}

Worklist& Call::work_on(Device device, Route route, bool has_host_gradients,
                        std::optional<int> block) {
  for (Worklist& work : worklists_) {
    if (work.is_for(device, route, has_host_gradients, block)) return work;
  }
  Worklist& work = worklists_.emplace_back(device, route, backend_on(device));
  work.has_host_gradients = has_host_gradients;
  work.block = block;
  if (!block) work.origins.reserve(expected_);
  return work;
}

}  // namespace fo
