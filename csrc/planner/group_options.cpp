#include "planner/group_options.h"

#include <algorithm>
#include <cctype>
#include <cmath>

#include "planner/matrix_options.h"
#include "rules/rule.h"

namespace fo {
namespace {

std::string name_of(const OptionSchema& option) {
  const std::string key = py::str(option.key);
  return option.item < 0 ? key : key + "[" + std::to_string(option.item) + "]";
}

std::string shown(py::handle value) { return py::repr(value); }

// Null for a value that is in its range. Otherwise the range, in words for an error.
const char* fault_of(double amount, Range range) {
  switch (range) {
    case Range::kAny: return amount == amount ? nullptr : "a number";
    case Range::kBelowOne: return amount >= 0 && amount < 1 ? nullptr : "at least 0 and below 1";
    case Range::kUpToOne: return amount >= 0 && amount <= 1 ? nullptr : "from 0 to 1";
    case Range::kFromOne: return amount >= 1 ? nullptr : "at least 1";
    case Range::kNonPositive: return amount <= 0 ? nullptr : "at most 0";
    default: return amount >= 0 && amount < INFINITY ? nullptr : "at least 0 and finite";
  }
}

// A schedule that ends at zero may miss it by a rounding error, even one of float32.
constexpr double kScheduleSlack = 1e-9;

struct PrecisionKeys {
  py::handle master = intern("master_weights"), stochastic = intern("stochastic_rounding"),
             seed = intern("seed"), state = intern("state_dtype"), warmup = intern("ema_warmup");
};

const PrecisionKeys& precision_keys() {
  static const PrecisionKeys keys;
  return keys;
}

const OptionSchema& ema_decay() {
  static const OptionSchema option{kEmaDecay, intern("ema_decay"), Range::kUpToOne, "ema_decay"};
  return option;
}

}  // namespace

const NamedEncoding* encoding_named(py::handle value) {
  std::string name = py::str(value);
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<u8>(letter)));
  if (name.rfind("torch.", 0) == 0) name.erase(0, 6);
  if (name == "fp32" || name == "float" || name == "none") name = "float32";
  if (name == "bf16") name = "bfloat16";
  for (const NamedEncoding& encoding : kEncodings) {
    if (name == encoding.name) return &encoding;
  }
  return nullptr;
}

Axes GroupPrecision::axes_of(const std::int64_t* shape, int ndim) const {
  if (least_factored) return Axes::largest_two(shape, ndim);
  const Program* program = form->program_for(ndim);
  const bool flattens =
      program && (program->flattens ||
                  (program->iterates && ndim > 2 && matrices->reading != MatrixOptions::kBatch));
  return flattens ? Axes::first_and_rest() : Axes::last_two(ndim);
}

bool GroupPrecision::cuts_blocks(const std::int64_t* shape, int ndim) const {
  const Program* program = form->program_for(ndim);
  if (!(program && program->iterates && program->looks_at_matrices())) return false;
  const auto [count, rows, columns] = lengths_of(shape, ndim, axes_of(shape, ndim));
  i64 row = 0;
  for (const i64 part : matrices->split_sizes) {
    if (row * columns % kScaleBlock != 0) return true;
    row += part;
  }
  return count > 1 && rows * columns % kScaleBlock != 0;
}

GroupOptions::GroupOptions(const Schema& of_optimizer, py::handle group, py::handle defaults,
                           std::size_t index, Checks checks)
    : group_(group), defaults_(defaults), index_(index) {
  if (!PyDict_Check(group.ptr())) throw py::type_error("a group must be a dict" + where());
  const Schema& schema = *(schema_ = &of_optimizer.for_group(group));
  options_ = schema.fixed;
  const bool may_wait = checks == kAll;
  for (const OptionSchema& option : schema.options) {
    if (checks == kShapes) break;
    if (option.range == Range::kFlag) {
      set(option, is_on(option.key, option.if_absent));
    } else if (option.range == Range::kChoice) {
      read_choice(option);
    } else {
      read_amount(option, may_wait);
    }
  }
  form_ = &schema.plain();
  for (std::size_t bit = 0; bit < schema.switches.size(); ++bit) {
    const auto [key, is_on_at_zero] = schema.switches[bit];
    if (is_on_at_zero ? chosen(key).has_value() : is_on(key, false)) form_ += 1 << bit;
  }
  const py::object decay = schema.takes_ema_decay ? find(ema_decay().key) : py::object();
  precision_.averages = decay && !decay.is_none();
  if (precision_.averages && checks != kShapes) read_amount(ema_decay(), may_wait);
  precision_.warms_up = precision_.averages && is_on(precision_keys().warmup, false);
  if (form_->iterates()) {
    matrix_options_ = std::make_shared<MatrixOptions>(
        read_matrix_options([&](py::handle key) { return find_for_iteration(key); }, where()));
  }
  static const py::handle factored = intern("factored");
  if (schema.least_factored)
    least_factored_ = is_on(factored, true) ? schema.least_factored : kUnknownSize;
  read_precision();
}

bool GroupOptions::try_change(py::handle key, py::handle value) {
  if (!PyUnicode_CheckExact(key.ptr()) || !PyUnicode_CHECK_INTERNED(key.ptr())) return false;
  if (schema_->iteration_keys) return false;  // any key might be one of those
  for (const OptionSchema& option : schema_->options) {
    if (!key.is(option.key)) continue;
    if (option.range != Range::kScheduled || !PyFloat_CheckExact(value.ptr())) return false;
    const double amount = PyFloat_AS_DOUBLE(value.ptr());
    set(option, amount);
    return unread_.empty() && !schema_->is_switch(key) && !fault_of(amount, option.range);
  }
  const auto& [master, stochastic, seed, state, warmup] = precision_keys();
  return !(key.is(master) || key.is(stochastic) || key.is(seed) || key.is(state) ||
           key.is(warmup) || key.is(ema_decay().key) || schema_->is_switch(key) ||
           Schema::chooses_fallback(key) || is_matrix_key(key));
}

Options GroupOptions::for_device(Device device, Call& call) const {
  Options options = options_;
  for (const auto& [index, tensor] : unread_) options[index] = call.number(tensor, device);
  return options;
}

void GroupOptions::set(const OptionSchema& option, double value) {
  if (option.index >= 0) options_[option.index] = Number::of(value);
}

py::object GroupOptions::find(py::handle key) const {
  const py::object value = find_in(group_, key);
  // A state dict has an empty dict for an option that it does not save.
  const bool is_given = value && !(PyDict_Check(value.ptr()) && PyDict_GET_SIZE(value.ptr()) == 0);
  return is_given ? value : find_in(defaults_, key);
}

py::object GroupOptions::find_for_iteration(py::handle key) const {
  if (!schema_->iteration_keys) return find(key);
  if (py::object constant = find_in(schema_->iteration_constants, key)) return constant;
  const py::object own = find_in(schema_->iteration_keys, key);
  return find(own ? py::handle(own) : key);
}

py::object GroupOptions::value_of(const OptionSchema& option) const {
  const py::object value = find(option.key);
  if (!value && option.if_none && option.item < 0) return py::none();
  if (!value) throw py::value_error(shown(option.key) + " is missing" + where());
  if (option.item < 0) return value;
  if (!PySequence_Check(value.ptr()) || py::len(value) != static_cast<std::size_t>(option.items)) {
    const std::string wanted =
        option.items == 2 ? "a pair"
                          : "a tuple of exactly " + std::to_string(option.items) + " values";
    throw py::value_error(std::string(py::str(option.key)) + " must be " + wanted + ", not " +
                          shown(value) + where());
  }
  return py::reinterpret_borrow<py::sequence>(value)[option.item];
}

void GroupOptions::read_amount(const OptionSchema& option, bool may_wait) {
  py::object value = value_of(option);
  if (option.if_none && value.is_none()) {
    set(option, *option.if_none);
    return;
  }
  if (!PyFloat_CheckExact(value.ptr()) && is_tensor(value)) {
    if (value.attr("numel")().cast<i64>() != 1) {
      throw py::value_error("Tensor " + name_of(option) + " must be 1-element" + where());
    }
    if (!may_wait && value.attr("is_cuda").cast<bool>()) {
      if (option.index >= 0) unread_.emplace_back(option.index, value);
      return;
    }
    value = value.attr("item")();
  }

  double amount = PyFloat_AsDouble(value.ptr());
  if (amount == -1 && PyErr_Occurred()) {
    PyErr_Clear();
    throw py::type_error(name_of(option) + " must be a number, not " + shown(value) + where());
  }
  if (option.range == Range::kScheduled && amount < 0 && amount > -kScheduleSlack) amount = 0;
  if (const char* fault = fault_of(amount, option.range)) {
    throw py::value_error("Invalid " + option.label + ": " + std::string(py::str(value)) + where() +
                          "; " + name_of(option) + " must be " + fault);
  }
  set(option, amount);
}

void GroupOptions::read_choice(const OptionSchema& option) {
  const py::object value = value_of(option);
  const auto& choices = option.choices;
  const auto found = value.is_none()
                         ? choices.begin()
                         : std::find(choices.begin(), choices.end(), std::string(py::str(value)));
  if (found == choices.end()) {
    std::string expected = "None";
    for (const std::string& choice : choices) expected += " or '" + choice + "'";
    throw py::value_error(name_of(option) + " " + shown(value) + " is not supported" + where() +
                          "; expected " + expected);
  }
  set(option, static_cast<double>(found - choices.begin()));
}

void GroupOptions::read_precision() {
  const auto& [master, stochastic, seed, state, warmup] = precision_keys();
  const std::optional<bool> has_master = chosen(master), is_stochastic = chosen(stochastic);
  precision_.master = has_master.value_or(is_stochastic != true);
  precision_.stochastic = is_stochastic.value_or(schema_->avoids_masters && !has_master);
  if (has_master == true && is_stochastic == true) {
    throw py::value_error("master_weights and stochastic_rounding are both on" + where() +
                          "; a weight with a master needs no rounding, so choose one");
  }
  if (const py::object given = find(state)) {
    const NamedEncoding* encoding = encoding_named(given);
    if (!encoding) {
      throw py::value_error("Invalid state_dtype: " + shown(given) + where() +
                            "; expected torch.float32, torch.bfloat16, torch.int8 or torch.int4");
    }
    precision_.state = encoding->encoding;
  }
  if (const py::object given = find(seed)) {
    const auto whole = py::reinterpret_steal<py::object>(PyNumber_Index(given.ptr()));
    if (whole) options_[kSeed].bits = PyLong_AsUnsignedLongLong(whole.ptr());
    if (PyErr_Occurred()) {
      PyErr_Clear();
      throw py::value_error("Invalid seed: " + shown(given) + where() +
                            "; expected an integer from 0 to 2**64 - 1");
    }
  }
}

bool GroupOptions::is_on(py::handle key, bool if_absent) const {
  const py::object value = find(key);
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

// Empty for a flag that is absent or None.
std::optional<bool> GroupOptions::chosen(py::handle key) const {
  const py::object value = find(key);
  return value && !value.is_none() ? std::optional(is_on(key, false)) : std::nullopt;
}

std::string GroupOptions::where() const { return " in group " + std::to_string(index_); }

}  // namespace fo
