// What a step will do, made afresh from the groups and the state, and validated.
#pragma once

#include "planner/call.h"
#include "planner/state_locations.h"
#include "planner/walk.h"

namespace fo {

class Plan : public Call {
 public:
  // Writes nothing. For a parameter that the kernels cannot take as it stands, calls
  // resolve(group index, parameter index, buffer names), which raises or returns what they can
  // take: (parameter, gradient, state entry, whether those stand for complex tensors, route).
  // `homes` is null if all state is resident, and `sharded_type` is as Shards takes it. The two
  // after `resolve` are those of KeysToAdopt.
  Plan(const Schema& schema, const py::list& groups, const py::dict& defaults, py::handle state,
       bool master_by_default, const StateLocations* locations, py::handle sharded_type,
       py::handle resolve, const py::frozenset& keys_to_adopt, const py::object& adopt,
       int threads);

  // Those that have gradients, in the groups' order.
  const py::list& params() const { return params_; }

  // One for each of devices().
  std::vector<Route> routes() const;

  // Whether any parameter is a DTensor, with a gradient or without.
  bool has_shards() const { return has_shards_; }

 private:
  // `key` is the parameter as the groups have it. Without a route, its home says which.
  bool try_add(const Parameter& parameter, py::handle key, Precision precision,
               std::optional<Route> route);
  void add_resolved(const Parameter& parameter, py::handle resolve);
  void compile(const Schema& schema);

  const StateLocations* locations_;  // read only by the constructor
  py::list params_;
  bool has_shards_ = false;
};

}  // namespace fo
