// What a step will do. It is made afresh from the groups and the state, and validated.
#pragma once

#include "planner/call.h"
#include "planner/walk.h"

namespace fo {

class Plan : public Call {
 public:
  // Writes nothing.
  explicit Plan(const PlanInputs& inputs);

  // The parameters that have gradients, in the groups' order.
  const py::list& params() const { return params_; }

  // Where each group starts among those, and then where the last one ends.
  const std::vector<std::size_t>& group_starts() const { return group_starts_; }

  // One for each of devices().
  std::vector<Route> routes() const;
  std::vector<std::optional<int>> blocks() const;

  // For each of devices(), what stands in .grad for each of the worklist's gradients if those are
  // on the host. norm() cannot measure such a worklist.
  std::vector<py::list> host_gradients() const;

  // Once a worklist that has a block is done, this lets backward use its gradients' memory again.
  void release_gradients(std::size_t worklist) { of_blocks_.erase(&worklists_.at(worklist)); }

  // Whether any parameter is a DTensor, with a gradient or without.
  bool has_shards() const { return has_shards_; }

  // The positions of the parameters whose matrices cannot be taken apart, or do not fit their
  // group's options. Each must be delegated or refused.
  const std::vector<std::size_t>& inseparable() const { return inseparable_; }

 private:
  // How a parameter came to try_add, which sees only plain tensors.
  struct Origin {
    py::handle param;  // as the groups have it
    bool is_sharded;
    Precision precision;
    std::optional<Route> route;  // given by the slow path; else it is where StateLocations has it
    std::optional<int> block = {};
    const ShardGeometry* shard = nullptr;  // of a DTensor whose precision may be random
  };

  // The parameters of one kind share the description of their arrays.
  struct Kind {
    const Program* program;
    Formats formats;
    Location of_state, of_gradient;

    bool operator==(const Kind& other) const {
      return program == other.program && formats == other.formats && of_state == other.of_state &&
             of_gradient == other.of_gradient;
    }
  };

  // False unless the kernels can take the parameter, its gradient and its state as they stand.
  // If they can, this takes over the parameter's references to its state.
  bool try_add(Parameter& parameter, const Origin& origin);
  void add_resolved(const Parameter& parameter, Origin origin, py::handle resolve);
  const Arrays& arrays_for(const Kind& wanted, const Form& form);
  // Gives a tensor that has just been added what its program and its sharding call for.
  void add_shape(const Group& group, const Origin& origin, const View& weights, Axes axes,
                 const Program& program, Formats formats, Operands& tensor);

  // These three are used only by the constructor.
  const StateLocations* locations_;
  py::handle host_memory_of_, unwrapped_;
  std::unordered_map<const Worklist*, py::list> host_gradients_;
  std::unordered_map<const Worklist*, py::list> of_blocks_;  // their gradients
  std::vector<std::pair<Kind, Arrays>> described_;
  py::list params_;
  bool has_shards_ = false;
  std::vector<std::size_t> inseparable_, group_starts_;
};

}  // namespace fo
