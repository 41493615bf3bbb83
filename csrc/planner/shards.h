// Seeing through DTensors to this rank's shards.
#pragma once

#include "planner/walk.h"

namespace fo {

// Whether it is one of FSDP1's flat shards, which are plain tensors, or a view of one.
bool is_under_fsdp1(py::handle param);

class Shards {
 public:
  // `type` is DTensor, or None if that has not been imported.
  explicit Shards(py::handle type)
      : type_(type.is_none() ? nullptr : reinterpret_cast<PyTypeObject*>(type.ptr())) {}

  bool is_sharded(py::handle object) const {
    return type_ && !is_ordinary_tensor(object) && PyObject_TypeCheck(object.ptr(), type_);
  }

  // Puts shards in the place of a parameter, its gradient and its arrays of state. False unless
  // all are DTensors, and the gradient is spread as the parameter is.
  bool try_unwrap(Parameter& parameter) const;

 private:
  bool try_unwrap(py::object& tensor) const;

  PyTypeObject* type_;
};

}  // namespace fo
