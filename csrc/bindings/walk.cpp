#include "bindings/walk.h"

#include "bindings/peek.h"

namespace fo {
namespace {

struct Names {
  py::handle params = intern("params"), grad = intern("grad"), param_names = intern("param_names");
};

const Names& names() {
  static const Names instance;
  return instance;
}

py::object borrow(py::handle object) { return py::reinterpret_borrow<py::object>(object); }

// Whether both are dicts of the same objects in the same order, their parameters aside.
bool have_same_options(py::handle a, py::handle b) {
  if (!a || !PyDict_Check(b.ptr()) || PyDict_GET_SIZE(a.ptr()) != PyDict_GET_SIZE(b.ptr()))
    return false;
  PyObject *key, *value, *other_key, *other_value;
  for (Py_ssize_t at = 0, other_at = 0;
       PyDict_Next(a.ptr(), &at, &key, &value) &&
       PyDict_Next(b.ptr(), &other_at, &other_key, &other_value);) {
    if (key != other_key) return false;
    if (value != other_value && key != names().params.ptr() && key != names().param_names.ptr())
      return false;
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

Walk::Walk(const Schema& schema, const py::list& groups, const py::dict& defaults, py::handle state,
           bool master_by_default)
    : schema_(schema),
      dicts_(groups),
      defaults_(defaults),
      state_(PyDict_Check(state.ptr()) ? state : nullptr),
      master_by_default_(master_by_default) {}

const std::vector<Parameter>& Walk::next() {
  batch_.clear();
  while (groups_.size() > 1) groups_.pop_front();

  wanted_.clear();
  while (batch_.size() < kPrefetchBatch && advance_group()) {
    wanted_.push_back(PyTuple_GET_ITEM(params_.ptr(), next_param_));
    batch_.push_back(
        {&groups_.back(), next_group_ - 1, next_param_++, borrow(wanted_.back()), {}, {}, {}});
  }
  prefetch_tensors(wanted_);

  wanted_.clear();
  for (auto& [group, group_index, index, param, grad, entry, state] : batch_) {
    grad = param.attr(names().grad);
    entry = entry_of(param, !grad.is_none());
    wanted_.push_back(entry);
  }
  prefetch_dicts(wanted_);

  wanted_.clear();
  for (auto& [group, group_index, index, param, grad, entry, state] : batch_) {
    if (!entry || !PyDict_Check(entry.ptr())) continue;
    state.read(entry, group->options.form().buffers, group->precision);
    wanted_.push_back(grad);
    state.for_each([&](py::handle tensor) { wanted_.push_back(tensor); });
  }
  prefetch_tensors(wanted_);
  return batch_;
}

// Moves on until params_ has one left. False if no group has.
bool Walk::advance_group() {
  while (next_param_ == params_.size()) {
    if (next_group_ >= dicts_.size()) return false;
    const py::object dict = dicts_[next_group_];
    if (!have_same_options(dict_, dict)) {
      const GroupOptions options(schema_, dict, defaults_, next_group_, false);
      groups_.push_back({options, options.precision(master_by_default_)});
      dict_ = dict;
    }
    params_ = py::object(dict[names().params]);
    next_group_ += 1;
    next_param_ = 0;
  }
  return true;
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
