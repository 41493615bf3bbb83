// What a step and an op on lists have in common: worklists, and the Python objects whose memory
// those point to.
#pragma once

#include <deque>
#include <optional>

#include "engine/worklist.h"
#include "torch/tensors.h"

namespace fo {

class Call {
 public:
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  // The device of each worklist: a GPU's ordinal, or -1 for the CPU.
  std::vector<int> devices() const;

  std::size_t count(std::size_t at) const { return origins(at).size(); }

  // The position of each of a worklist's tensors in the caller's order.
  const std::vector<u32>& origins(std::size_t at) const { return worklists_.at(at).origins; }

  // The positions of two tensors that share memory which is written. See engine/overlap.h.
  std::optional<std::pair<u32, u32>> overlap(bool with_inputs) const;

  // Writes the norm of all a worklist's inputs, or of each, into a float32 or float64 tensor.
  void norm(std::size_t at, double order, bool per_tensor, py::handle out);

  // A float or a one-element tensor, in a form that `device` can read.
  Number number(py::handle value, Device device);

 protected:
  // `expected` is a guess at the number of tensors, and `held_each` at the objects that each holds.
  explicit Call(int threads, std::size_t expected = 0, int held_each = 1)
      : threads_(threads), expected_(expected) {
    held_.reserve(expected * held_each);
  }

  std::unique_ptr<Backend> backend_on(Device device) const;
  // Finds that worklist, or adds it.
  Worklist& work_on(Device device, Route route = Route::kResident, bool has_host_gradients = false,
                    std::optional<int> block = {});
  // Keeps an object alive for as long as kernels may use its memory.
  FO_INLINE void hold(py::object&& object) { held_.push_back(std::move(object)); }
  FO_INLINE void hold(py::handle object) { hold(py::reinterpret_borrow<py::object>(object)); }

  // Calls `run` on each worklist with the GIL released, the CPU's last so that GPUs work beside it.
  template <class Run>
  void for_each_worklist(Run run) {
    const py::gil_scoped_release release;
    for (const bool on_cpu : {false, true}) {
      for (std::size_t at = 0; at < worklists_.size(); ++at) {
        if (worklists_[at].device.is_cpu() == on_cpu) run(at);
      }
    }
  }

  std::deque<Worklist> worklists_;
  int threads_;

 private:
  std::size_t expected_;
  std::vector<py::object> held_;
};

}  // namespace fo
