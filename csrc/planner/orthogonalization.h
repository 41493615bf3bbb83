// Runs iteration::OwnersStages (rules/iteration.h) on the whole directions that this rank owns.
#pragma once

#include "planner/call.h"
#include "planner/schemas.h"

namespace fo {

class Orthogonalization : public Call {
 public:
  Orthogonalization(const Schema& schema, py::dict defaults, int threads)
      : Call(threads), schema_(schema), defaults_(std::move(defaults)) {}

  // Takes a contiguous bfloat16 tensor, whose matrices and options are as in that group.
  void add(py::handle direction, py::handle group, bool applies_gain);

  // Normalises each matrix in place, iterates on it, and multiplies it by any gain of its shape.
  void run();

 private:
  const Schema& schema_;
  py::dict defaults_;
};

}  // namespace fo
