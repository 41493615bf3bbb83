#include "planner/matrix_options.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace fo {
namespace {

constexpr int kUsualRounds = 5, kTooManyRounds = 100;

struct Keys {
  py::handle coefficients = intern("ns_coefficients"), rounds = intern("ns_steps"),
             reading = intern("matrices"), split_sizes = intern("split_sizes");
};

const Keys& keys() {
  static const Keys instance;
  return instance;
}

// From Amsel et al., "The Polar Express" (2025). The last round is repeated for as long as needed.
Round polar_express(int round) {
  constexpr double kRounds[][3] = {
      {8.28721201814563, -23.595886519098837, 17.300387312530933},
      {4.107059111542203, -2.9478499167379106, 0.5448431082926601},
      {3.9486908534822946, -2.908902115962949, 0.5518191394370137},
      {3.3184196573706015, -2.488488024314874, 0.51004894012372},
      {2.300652019954817, -1.6689039845747493, 0.4188073119525673},
      {1.891301407787398, -1.2679958271945868, 0.37680408948524835},
      {1.8750014808534479, -1.2500016453999487, 0.3750001645474248},
      {1.875, -1.25, 0.375},
  };
  constexpr int kLast = std::size(kRounds) - 1;
  // Each earlier polynomial is taken at x / 1.05, so that rounding cannot carry x out of its range.
  const double safety = round < kLast ? 1.05 : 1;
  Round coefficients;
  for (int k = 0; k < 3; ++k) {
    coefficients[k] = kRounds[std::min(round, kLast)][k] / std::pow(safety, 2 * k + 1);
  }
  return coefficients;
}

class Reader {
 public:
  Reader(py::handle key, py::object value, const std::string& where)
      : key_(key), value_(std::move(value)), where_(where) {}

  bool is_given() const { return value_ && !value_.is_none(); }
  py::handle value() const { return value_; }

  // In lower case, with underscores between the words. Empty unless the value is a string.
  std::string name() const {
    if (!PyUnicode_Check(value_.ptr())) return "";
    std::string name = py::str(value_.attr("strip")().attr("lower")());
    std::replace_if(name.begin(), name.end(), [](char c) { return c == '-' || c == ' '; }, '_');
    return name;
  }

  // Of the value or of something in it. None unless that is a list, or like one.
  static std::optional<py::tuple> items(py::handle list) {
    const bool is_text = PyUnicode_Check(list.ptr()) || PyBytes_Check(list.ptr());
    if (!is_text && PySequence_Check(list.ptr()) && PySequence_Size(list.ptr()) >= 0) {
      return py::tuple(py::reinterpret_borrow<py::object>(list));
    }
    PyErr_Clear();
    return std::nullopt;
  }

  double number(py::handle item, const char* expected) const {
    const double amount = PyFloat_AsDouble(item.ptr());
    if (amount == -1 && PyErr_Occurred()) {
      PyErr_Clear();
      throw py::type_error(message(expected));
    }
    if (!std::isfinite(static_cast<float>(amount))) refuse(expected);
    return amount;
  }

  [[noreturn]] void refuse(const std::string& expected) const {
    throw py::value_error(message(expected));
  }

 private:
  std::string message(const std::string& expected) const {
    const std::string key = py::str(key_), shown = py::repr(value_ ? value_ : py::none());
    return "Invalid " + key + ": " + shown + where_ + "; " + key + " must be " + expected;
  }

  py::handle key_;
  py::object value_;
  const std::string& where_;
};

std::vector<Round> read_rounds(const Reader& coefficients, const Reader& steps) {
  std::size_t count = kUsualRounds;
  if (steps.is_given()) {
    constexpr const char* kExpected = "a whole number less than 100";
    const double given = steps.number(steps.value(), kExpected);
    if (given < 0 || given >= kTooManyRounds || given != std::floor(given)) steps.refuse(kExpected);
    count = static_cast<std::size_t>(given);
  }

  constexpr const char* kExpected =
      "a tuple of exactly 3 values that are finite numbers, a list with such a tuple for each of "
      "fewer than 100 rounds, or 'polar_express'";
  if (!coefficients.is_given()) coefficients.refuse(kExpected);
  std::vector<Round> rounds;
  if (coefficients.name() == "polar_express") {
    while (rounds.size() < count) rounds.push_back(polar_express(rounds.size()));
    return rounds;
  }
  const auto round_of = [&](py::handle triple) {
    const std::optional<py::tuple> items = Reader::items(triple);
    if (!items || items->size() != 3) coefficients.refuse(kExpected);
    Round round;
    for (int k = 0; k < 3; ++k) round[k] = coefficients.number((*items)[k], kExpected);
    return round;
  };
  const std::optional<py::tuple> items = Reader::items(coefficients.value());
  if (!items || items->empty() || items->size() >= kTooManyRounds) coefficients.refuse(kExpected);
  if (const auto inner = Reader::items((*items)[0]); !inner || inner->size() == 1) {
    return std::vector<Round>(count, round_of(*items));
  }
  for (const py::handle triple : *items) rounds.push_back(round_of(triple));
  if (steps.is_given() && count != rounds.size()) {
    steps.refuse(std::to_string(rounds.size()) +
                 ", the number of rounds in ns_coefficients, or be left out");
  }
  return rounds;
}

MatrixOptions::Reading read_reading(const Reader& reading) {
  if (!reading.is_given()) return MatrixOptions::kUnsaid;
  if (reading.name() == "flatten") return MatrixOptions::kFlatten;
  if (reading.name() != "batch") reading.refuse("'flatten', 'batch' or None");
  return MatrixOptions::kBatch;
}

std::vector<i64> read_split_sizes(const Reader& sizes) {
  if (!sizes.is_given()) return {};
  constexpr const char* kExpected = "a list of whole numbers from 1, with the rows of each part";
  const std::optional<py::tuple> items = Reader::items(sizes.value());
  if (!items || items->empty()) sizes.refuse(kExpected);
  std::vector<i64> rows;
  for (const py::handle item : *items) {
    const double size = sizes.number(item, kExpected);
    if (size < 1 || size > 0x1p40 || size != std::floor(size)) sizes.refuse(kExpected);
    rows.push_back(static_cast<i64>(size));
  }
  return rows;
}

}  // namespace

bool is_matrix_key(py::handle key) {
  const auto& [coefficients, rounds, reading, split_sizes] = keys();
  return key.is(coefficients) || key.is(rounds) || key.is(reading) || key.is(split_sizes);
}

MatrixOptions read_matrix_options(const std::function<py::object(py::handle)>& find,
                                  const std::string& where) {
  const auto reader = [&](py::handle key) { return Reader(key, find(key), where); };
  return {read_rounds(reader(keys().coefficients), reader(keys().rounds)),
          read_reading(reader(keys().reading)), read_split_sizes(reader(keys().split_sizes))};
}

}  // namespace fo
