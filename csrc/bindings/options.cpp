#include "bindings/options.h"

#include <cmath>

namespace fo {
namespace {

std::string name_of(const OptionSchema& option) {
  const std::string key = py::str(option.key);
  return option.item < 0 ? key : key + "[" + std::to_string(option.item) + "]";
}

std::string shown(py::handle value) { return py::repr(value); }

}  // namespace

py::handle find_in(py::handle dict, py::handle key) {
  PyObject* value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (!value && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

GroupOptions::GroupOptions(const Schema& schema, py::handle group, py::handle defaults,
                           std::size_t index, bool may_wait)
    : group_(group), defaults_(defaults), index_(index) {
  if (!PyDict_Check(group.ptr())) throw py::type_error("a group must be a dict" + where());
  for (const OptionSchema& option : schema.options) {
    if (option.range == Range::kFlag) {
      options_[option.index] = Number::of(is_on(option.key, option.if_absent));
    } else {
      read_amount(option, may_wait);
    }
  }
  const bool extended = schema.extending_key && is_on(schema.extending_key, false);
  form_ = extended ? &schema.extended : &schema.plain;
}

Options GroupOptions::for_device(Device device, Call& call) const {
  Options options = options_;
  for (const auto& [index, tensor] : unread_) options[index] = call.number(tensor, device);
  return options;
}

py::handle GroupOptions::find(py::handle key) const {
  const py::handle value = find_in(group_, key);
  return value ? value : find_in(defaults_, key);
}

py::object GroupOptions::value_of(const OptionSchema& option) const {
  const auto value = py::reinterpret_borrow<py::object>(find(option.key));
  if (!value) throw py::value_error(shown(option.key) + " is missing" + where());
  if (option.item < 0) return value;
  if (!PySequence_Check(value.ptr()) || py::len(value) != 2) {
    throw py::value_error(std::string(py::str(option.key)) + " must be a pair, not " +
                          shown(value) + where());
  }
  return py::reinterpret_borrow<py::sequence>(value)[option.item];
}

void GroupOptions::read_amount(const OptionSchema& option, bool may_wait) {
  py::object value = value_of(option);
  if (!PyFloat_CheckExact(value.ptr()) && is_tensor(value)) {
    if (value.attr("numel")().cast<i64>() != 1) {
      throw py::value_error("Tensor " + name_of(option) + " must be 1-element" + where());
    }
    if (!may_wait && value.attr("is_cuda").cast<bool>()) {
      unread_.emplace_back(option.index, value);
      return;
    }
    value = value.attr("item")();
  }

  const double amount = PyFloat_AsDouble(value.ptr());
  if (amount == -1 && PyErr_Occurred()) {
    PyErr_Clear();
    throw py::type_error(name_of(option) + " must be a number, not " + shown(value) + where());
  }
  const bool below_one = option.range == Range::kBelowOne;
  if (!(amount >= 0 && amount < (below_one ? 1 : INFINITY))) {
    throw py::value_error("Invalid " + std::string(option.label) + ": " +
                          std::string(py::str(value)) + where() + "; " + name_of(option) +
                          " must be at least 0 and " + (below_one ? "below 1" : "finite"));
  }
  options_[option.index] = Number::of(amount);
}

bool GroupOptions::is_on(py::handle key, bool if_absent) const {
  const auto value = py::reinterpret_borrow<py::object>(find(key));
  if (!value) return if_absent;
  if (PyBool_Check(value.ptr())) return value.ptr() == Py_True;
  // The text "false" from a configuration file would count as true.
  if (PyUnicode_Check(value.ptr())) {
    throw py::type_error(shown(key) + " must be True or False, not " + shown(value) + where());
  }
  // A momentum held on a GPU needs its buffer whatever its value is now.
  if (is_tensor(value) && value.attr("is_cuda").cast<bool>()) return true;
  return py::bool_(value);
}

std::string GroupOptions::where() const { return " in group " + std::to_string(index_); }

}  // namespace fo
