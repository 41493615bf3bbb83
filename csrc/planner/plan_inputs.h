// What Python hands over for the planning of one step.
#pragma once

#include "planner/schemas.h"
#include "planner/shard_geometry.h"
#include "planner/state_locations.h"

namespace fo {

struct PlanInputs {
  const Schema* schema;
  py::list groups;
  py::dict defaults;
  py::object state;
  // None, or a dict from id(parameter) to what stands in for its .grad.
  py::object gradients;
  // host_memory_of(gradient) gives the values of one that has been offloaded, or else None.
  py::object host_memory_of;
  // Gives the plain tensor of a parameter that wraps one, and any other parameter as it is.
  py::object unwrapped;
  const StateLocations* locations;  // null if all state is beside its parameters
  py::object sharded_type;          // DTensor, or None if that has not been imported
  ShardGeometries* geometries;
  // resolve(group index, parameter index) is called for a parameter that the kernels cannot take as
  // it stands. It raises, or returns what they can take: (weights, gradient, state entry, whether
  // those stand for complex tensors, route).
  py::object resolve;
  // adopt() is called before the first group with one of these keys is read, and may rewrite
  // groups.
  py::frozenset keys_to_adopt;
  py::object adopt;
  int threads;
  // By id(parameter), the Worklist::block of those that have one.
  std::unordered_map<u64, int> blocks;
};

}  // namespace fo
