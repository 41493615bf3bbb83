// Collects each parameter's tensors from param_groups and state. Nothing is remembered between
// steps, because other code edits both.
#pragma once

#include <deque>
#include <unordered_map>

#include "planner/group_options.h"
#include "planner/plan_inputs.h"

namespace fo {

// The options of one group, or of several in a row that have the very same.
struct Group {
  GroupOptions options;
  Precision precision;
  // The worklist that took the group's previous parameter, and the options' index in that worklist.
  Worklist* work = nullptr;
  u32 options_index = 0;
};

// One parameter, with its place in the groups and the tensors that a step needs for it.
struct Parameter {
  Group* group;
  std::size_t group_index, index;
  py::object param, grad, entry;
  StateTensors state;
};

// The number of parameters in the groups that are well formed.
std::size_t count_params(const py::list& groups);

class Walk {
 public:
  explicit Walk(const PlanInputs& inputs);

  // Returns the next few parameters, with their tensors prefetched, or none at the end. For a
  // parameter that has no gradient, `grad` is None and the state is not read.
  std::vector<Parameter>& next();

 private:
  bool advance_group();
  py::object gradient_of(py::handle param) const;
  void read_options(const py::object& dict);
  py::object entry_of(py::handle param, bool needed);

  const PlanInputs& inputs_;
  py::handle state_;  // null unless it is a dict
  bool has_adopted_ = false;
  std::deque<Group> groups_;  // those of the batch
  py::object dict_;
  py::tuple params_;
  std::size_t next_group_ = 0, next_param_ = 0;
  std::vector<Parameter> batch_;
  std::vector<py::handle> wanted_;

  Py_ssize_t state_position_ = 0;
  std::unordered_map<PyObject*, py::object> state_by_address_;
};

}  // namespace fo
