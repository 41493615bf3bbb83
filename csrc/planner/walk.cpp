#include "planner/walk.h"

#include <utility>

#include "torch/tensor_impl_probe.h"

namespace fo {
namespace {

struct Names {
  py::handle params = intern("params"), grad = intern("grad"), param_names = intern("param_names"),
             isdisjoint = intern("isdisjoint");
};

FO_INLINE const Names& names() {
  static const Names instance;
  return instance;
}

FO_INLINE py::object borrow(py::handle object) {
  return py::reinterpret_borrow<py::object>(object);
}

// Calls change(key, value) for each option whose value is a different object in `next`. Returns
// true only if the two groups have the same keys in the same order, and every call returned true.
template <class Change>
bool for_each_difference(py::handle previous, py::handle next, Change change) {
  if (!previous || !PyDict_Check(next.ptr()) ||
      PyDict_GET_SIZE(previous.ptr()) != PyDict_GET_SIZE(next.ptr())) {
    return false;
  }
  PyObject *old_key, *old_value, *key, *value;
  for (Py_ssize_t old_at = 0, at = 0; PyDict_Next(previous.ptr(), &old_at, &old_key, &old_value) &&
                                      PyDict_Next(next.ptr(), &at, &key, &value);) {
    if (key != old_key) return false;
    const bool is_option = key != names().params.ptr() && key != names().param_names.ptr();
    if (value != old_value && is_option && !change(key, value)) return false;
  }
  return true;
}

}  // namespace

std::size_t count_params(const py::list& groups) {
  std::size_t count = 0;
  for (const py::handle group : groups) {
    const py::object params =
        PyDict_Check(group.ptr()) ? find_in(group, names().params) : py::object();
    if (params && PyList_Check(params.ptr())) count += PyList_GET_SIZE(params.ptr());
  }
  return count;
}

Walk::Walk(const PlanInputs& inputs)
    : inputs_(inputs),
      state_(PyDict_Check(inputs.state.ptr()) ? py::handle(inputs.state) : nullptr) {
  batch_.reserve(kPrefetchBatch);
  wanted_.reserve(8 * kPrefetchBatch);
}

std::vector<Parameter>& Walk::next() {
  batch_.clear();
  while (groups_.size() > 1) groups_.pop_front();

  wanted_.clear();
  while (batch_.size() < kPrefetchBatch && advance_group()) {
    Parameter& added = batch_.emplace_back();
    added.group = &groups_.back();
    added.group_index = next_group_ - 1;
    added.index = next_param_++;
    added.param = borrow(PyTuple_GET_ITEM(params_.ptr(), added.index));
    wanted_.push_back(added.param);
  }
  prefetch_tensors(wanted_);

  wanted_.clear();
  for (auto& [group, group_index, index, param, grad, entry, state] : batch_) {
    grad = gradient_of(param);
    entry = entry_of(param, !grad.is_none());
    wanted_.push_back(entry);
  }
  prefetch_dicts(wanted_);

  wanted_.clear();
  for (auto& [group, group_index, index, param, grad, entry, state] : batch_) {
    if (!entry || !PyDict_Check(entry.ptr())) continue;
    state.read(entry, group->options.form().buffers, group->precision);
    wanted_.push_back(grad);
    state.for_each([&](const py::handle& tensor) { wanted_.push_back(tensor); });
  }
  prefetch_tensors(wanted_);
  return batch_;
}

FO_INLINE py::object Walk::gradient_of(py::handle param) const {
  if (inputs_.gradients.is_none()) return py::getattr(param, names().grad);
  return inputs_.gradients[py::int_(reinterpret_cast<std::uintptr_t>(param.ptr()))];
}

// Moves to the next group that has a parameter left. False if there is no such group.
FO_INLINE bool Walk::advance_group() {
  while (next_param_ == static_cast<std::size_t>(PyTuple_GET_SIZE(params_.ptr()))) {
    if (next_group_ >= inputs_.groups.size()) return false;
    const py::object dict = inputs_.groups[next_group_];
    read_options(dict);
    params_ = py::object(dict[names().params]);
    next_group_ += 1;
    next_param_ = 0;
  }
  return true;
}

// A model may have a group for each tensor, and those differ in little but their learning rates.
void Walk::read_options(const py::object& dict) {
  bool is_changed = false;
  const auto change = [&](py::handle key, py::handle value) {
    if (!std::exchange(is_changed, true)) groups_.emplace_back(groups_.back()).work = nullptr;
    return groups_.back().options.try_change(key, value);
  };
  if (!for_each_difference(dict_, dict, change)) {
    if (!has_adopted_ && !inputs_.keys_to_adopt.attr(names().isdisjoint)(dict).cast<bool>()) {
      has_adopted_ = true;
      inputs_.adopt();
    }
    const GroupOptions options(*inputs_.schema, dict, inputs_.defaults, next_group_,
                               GroupOptions::kWithoutWaiting);
    groups_.push_back({options, options.precision().precision});
  }
  dict_ = dict;
}

// Hashing a tensor calls Python, so this goes through the dict beside the parameters, and builds an
// index by address only if their orders differ.
py::object Walk::entry_of(py::handle param, bool needed) {
  if (!state_) return {};
  PyObject *key, *entry;
  if (Py_ssize_t ahead = state_position_;
      PyDict_Next(state_.ptr(), &ahead, &key, &entry) && key == param.ptr()) {
    state_position_ = ahead;
    return needed ? borrow(entry) : py::object();
  }
  if (!needed) return {};
  if (state_by_address_.empty()) {
    state_by_address_.reserve(PyDict_Size(state_.ptr()));
    for (Py_ssize_t at = 0; PyDict_Next(state_.ptr(), &at, &key, &entry);) {
      state_by_address_.emplace(key, borrow(entry));
    }
  }
  const auto found = state_by_address_.find(param.ptr());
  return found == state_by_address_.end() ? py::object() : found->second;
}

}  // namespace fo
