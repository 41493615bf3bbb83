#include "bindings/step.h"

#include <unordered_map>

#include "engine/phases.h"

namespace fo {
namespace {

struct Names {
  py::handle params = intern("params"), grad = intern("grad"), step = intern("step");
};

const Names& names() {
  static const Names instance;
  return instance;
}

py::object borrow(py::handle object) { return py::reinterpret_borrow<py::object>(object); }

}  // namespace

struct Step::Group {
  std::size_t index;
  GroupOptions options;
  // Where the previous parameter went, and the options' index there.
  Worklist* work = nullptr;
  u32 options_index = 0;
};

struct Step::Tensors {
  py::object param, grad, step;
  py::object buffers[kMaxArrays - kFirstState];
};

// Finds each parameter's entry in optimizer.state. Hashing a tensor calls Python, so this walks the
// dict beside the parameters, and builds an index by address only if their orders differ.
class Step::StateCursor {
 public:
  explicit StateCursor(py::handle state) : state_(PyDict_Check(state.ptr()) ? state : nullptr) {}

  // Call for every parameter in turn. Null if it has no entry, or if none is `needed`.
  py::object next(py::handle param, bool needed) {
    if (!state_) return {};
    PyObject *key, *entry;
    if (Py_ssize_t ahead = position_;
        PyDict_Next(state_.ptr(), &ahead, &key, &entry) && key == param.ptr()) {
      position_ = ahead;
      return borrow(entry);
    }
    if (!needed) return {};
    if (by_address_.empty()) {
      by_address_.reserve(PyDict_Size(state_.ptr()));
      for (Py_ssize_t at = 0; PyDict_Next(state_.ptr(), &at, &key, &entry);) {
        by_address_.emplace(key, borrow(entry));
      }
    }
    const auto found = by_address_.find(param.ptr());
    return found == by_address_.end() ? py::object() : found->second;
  }

 private:
  py::handle state_;
  Py_ssize_t position_ = 0;
  std::unordered_map<PyObject*, py::object> by_address_;
};

Step::Step(const Schema& schema, const py::list& groups, const py::dict& defaults, py::handle state,
           py::handle resolve, int threads)
    : Call(threads) {
  StateCursor cursor(state);
  for (std::size_t index = 0; index < groups.size(); ++index) {
    const py::object dict = groups[index];
    Group group{index, GroupOptions(schema, dict, defaults, index, false)};
    add_group(group, py::object(dict[names().params]), cursor, resolve);
  }
}

void Step::add_group(Group& group, const py::sequence& params, StateCursor& state,
                     py::handle resolve) {
  const auto keys = py::reinterpret_borrow<py::tuple>(group.options.form().buffers);
  const std::size_t buffers = keys.size(), count = params.size();
  for (std::size_t index = 0; index < count; ++index) {
    const py::object param = params[index];
    Tensors tensors{param, param.attr(names().grad), {}, {}};
    const py::object entry = state.next(param, !tensors.grad.is_none());
    if (tensors.grad.is_none()) continue;

    if (entry && PyDict_Check(entry.ptr())) {
      tensors.step = borrow(find_in(entry, names().step));
      for (std::size_t k = 0; k < buffers; ++k) {
        tensors.buffers[k] = borrow(find_in(entry, PyTuple_GET_ITEM(keys.ptr(), k)));
      }
    }
    if (!try_add(group, tensors)) {
      const py::tuple resolved = resolve(group.index, index, keys);
      tensors = {resolved[0], resolved[1], resolved[2], {}};
      for (std::size_t k = 0; k < buffers; ++k) tensors.buffers[k] = resolved[3 + k];
      if (!try_add(group, tensors)) {
        throw py::type_error("the kernels cannot take parameter " + std::to_string(index) +
                             " of group " + std::to_string(group.index));
      }
    }
    params_.append(param);
  }
}

bool Step::try_add(Group& group, const Tensors& tensors) {
  if (!tensors.step || is_negated(tensors.param) || is_negated(tensors.grad)) return false;
  View param, grad, step;
  if (!try_view(tensors.param, param) || !is_dense(param)) return false;
  if (!try_view(tensors.grad, grad) || !is_laid_out_like(grad, param)) return false;
  if (grad.dtype == DType::kFloat64 && param.dtype != DType::kFloat64) return false;
  if (!try_view(tensors.step, step) || step.size != 1 || step.dtype != DType::kFloat32 ||
      step.device != param.device) {
    return false;
  }

  const Formats formats{grad.dtype, param.dtype};
  const Form& form = group.options.form();
  const Py_ssize_t buffers = PyTuple_GET_SIZE(form.buffers.ptr());
  Operands operands{{grad.data, param.data}, param.size, 0, 0, static_cast<float*>(step.data)};
  for (Py_ssize_t k = 0; k < buffers; ++k) {
    View buffer;
    if (!tensors.buffers[k] || !try_view(tensors.buffers[k], buffer) ||
        buffer.dtype != formats.state() || !is_laid_out_like(buffer, param)) {
      return false;
    }
    operands.arrays[kFirstState + k] = buffer.data;
  }

  if (!group.work || group.work->device != param.device) {
    group.work = &work_on(param.device);
    group.options_index = group.work->add_options(group.options.for_device(param.device, *this));
  }
  operands.options = group.options_index;
  group.work->add(form.rule, formats, operands, static_cast<u32>(params_.size()));
  for (const py::object* tensor : {&tensors.param, &tensors.grad, &tensors.step}) hold(*tensor);
  for (Py_ssize_t k = 0; k < buffers; ++k) hold(tensors.buffers[k]);
  return true;
}

void Step::apply(py::handle norm, py::handle loss_scale, py::handle overflow, double max_norm,
                 bool skip_nonfinite, py::handle norm_out, py::handle skipped_out,
                 const py::list& ratios) {
  std::vector<Updater> updaters;
  for (Worklist& work : parts_) {
    const Device device = work.device;
    Guard guard{number(norm, device), number(loss_scale, device), number(overflow, device),
                max_norm, skip_nonfinite, nullptr, nullptr};
    if (updaters.empty()) {
      guard.skipped_out = static_cast<bool*>(result_memory(skipped_out, device, sizeof(bool)));
      if (!norm_out.is_none()) {
        guard.norm_out = static_cast<float*>(result_memory(norm_out, device, sizeof(float)));
      }
    }
    void* ratios_out = nullptr;
    if (!ratios.empty()) {
      ratios_out = result_memory(ratios[updaters.size()], device, work.origins.size() * sizeof(float));
    }
    updaters.emplace_back(work, guard, static_cast<float*>(ratios_out));
  }
  run_parts([&](std::size_t part) { updaters[part].run(); });
}

}  // namespace fo
