// How each rule's options and state are spelled in Python.
#pragma once

#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "engine/program.h"
#include "planner/state_tensors.h"

namespace fo {

// kScheduled is kNonNegative, except that a rounding error below zero counts as zero.
enum class Range {
  kFlag,
  kChoice,
  kAny,
  kNonNegative,
  kScheduled,
  kBelowOne,
  kUpToOne,
  kFromOne,
  kNonPositive
};

struct OptionSchema {
  int index;  // in Options; negative if it is only checked
  py::handle key;
  Range range;
  std::string label = "";                 // for errors, in torch.optim's words
  int item = -1;                          // position in a tuple, as for betas
  int items = 2;                          // that tuple's length
  bool if_absent = false;                 // a flag's value in a group that leaves it out
  std::vector<std::string> choices = {};  // None stands for the first
  std::optional<double> if_none = {};     // if an amount may be None, or be left out
};

// A rule's programs, with its buffers.
struct Form {
  // By a parameter's number of dimensions, with the last for any more. Null refuses a parameter.
  std::vector<std::shared_ptr<const Program>> programs;
  py::handle names, signed_names;  // tuples
  std::vector<Buffer> buffers;
  // If it has one, this serves the plain tensors whose last two dimensions are 1. It takes every
  // buffer for one that has a number for each element.
  std::shared_ptr<const Program> for_numbers = {};

  const Program* program_for(std::size_t ndim) const {
    return programs[std::min(ndim, programs.size() - 1)].get();
  }
  // If any of its programs iterates, then the one for matrices does.
  bool iterates() const { return program_for(2) && program_for(2)->iterates; }
};

// An option that chooses a form. It is on if it is true or not zero, or else if it is not None.
struct Switch {
  py::handle key;
  bool is_on_at_zero = false;
};

struct Schema {
  std::vector<OptionSchema> options;
  // The index of a group's form has a bit for each switch that is on.
  std::vector<Form> forms;
  std::vector<Switch> switches = {};
  // For the groups that opt out of the rule.
  std::shared_ptr<const Schema> fallback = {};

  Options fixed = {};           // the values of the options that a group cannot set
  bool takes_ema_decay = true;  // false if the rule has an option of its own by that name
  // Whether bfloat16 weights are by default rounded at random, and so need no master.
  bool avoids_masters = false;
  // Whether flattening a parameter, or taking a complex one as pairs, could change the result.
  bool depends_on_shapes = false;
  // If not 0, a tensor's rows and columns are its two largest dimensions. One whose dimensions are
  // all shorter than this counts as a vector, and so does any in a group with `factored` off.
  i64 least_factored = 0;

  // For a traced rule that iterates. Each of Muon's keys for the rounds is in one of these dicts,
  // which give its value or the key of the hyperparameter that has it.
  py::object iteration_constants = {}, iteration_keys = {};

  const Form& plain() const { return forms.front(); }
  const Form& widest() const { return forms.back(); }  // it has the most buffers
  bool is_switch(py::handle key) const;
  // Those of the program that has most, of which any other's are the first. A program that
  // iterates has its exchanges in each wave, and one kMatrices at the end stands for them all.
  std::vector<Exchange> exchanges() const;
  // This schema, or its fallback if the group has opted out of the rule.
  const Schema& for_group(py::handle group) const;
  // Gives each number that `model` has under the same key the range that it has there.
  void take_ranges_of(const Schema& model);
  // Whether for_group looks at this interned key.
  static bool chooses_fallback(py::handle key);
};

// By their names in fused_optim._C.
std::vector<std::pair<const char*, Schema>> built_in_schemas();

// An option is (key, position in its tuple or -1, the tuple's length, whether it may be None,
// which the kernels see as NaN, its place among the options that they read or -1). A buffer is
// (key, whether it can be negative, its space, any encoding that it always has).
using TracedOption = std::tuple<std::string, int, int, bool, int>;
using TracedBuffer = std::tuple<std::string, bool, Space, std::optional<Encoding>>;
Schema traced_schema(const std::vector<TracedOption>& options,
                     const std::vector<TracedBuffer>& buffers,
                     const std::vector<std::shared_ptr<Program>>& programs,
                     py::dict iteration_constants, py::dict iteration_keys);

}  // namespace fo
