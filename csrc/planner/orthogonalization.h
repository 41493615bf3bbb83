// Runs muon::OwnersStages (rules/muon.h) on the whole directions that this rank owns.
#pragma once

#include "planner/call.h"
#include "planner/schemas.h"

namespace fo {

class Orthogonalization : public Call {
 public:
  Orthogonalization(const Schema& muon, py::dict defaults, int threads)
      : Call(threads), muon_(muon), defaults_(std::move(defaults)) {}

  // Takes a contiguous bfloat16 tensor, whose matrices and options are as in that group.
  void add(py::handle direction, py::handle group);

  // Normalises each matrix in place, iterates on it, and multiplies it by the gain of its shape.
  void run();

 private:
  const Schema& muon_;
  py::dict defaults_;
};

}  // namespace fo
