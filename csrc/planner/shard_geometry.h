// What a DTensor's format and random words depend on. Python works it out, once for each parameter.
#pragma once

#include <unordered_map>

#include "core/shard.h"
#include "planner/state_format.h"

namespace fo {

struct ShardGeometry {
  i64 size;  // of the whole tensor
  BlockOrder blocks;
  bool is_in_order;  // whether the shard's dimensions lie in memory as the whole tensor's do
  IndexMap map;
};

class ShardGeometries {
 public:
  // describe(parameter) returns its ShardGeometry.
  explicit ShardGeometries(py::object describe) : describe_(std::move(describe)) {}

  // torch never changes a DTensor's spec in place, so an answer holds while the spec is the same.
  const ShardGeometry& of(py::handle param) {
    static const py::handle name = intern("_spec");
    const py::object spec = param.attr(name);
    Known& known = known_[param.ptr()];
    if (!known.spec.is(spec)) known = {describe_(param).cast<ShardGeometry>(), spec};
    return known.geometry;
  }

 private:
  struct Known {
    ShardGeometry geometry;
    py::object spec;
  };

  py::object describe_;
  std::unordered_map<PyObject*, Known> known_;
};

}  // namespace fo
