// Recognising a parameter's state that is already in the format that its group asks for.
#pragma once

#include "engine/frames.h"
#include "planner/state_format.h"

namespace fo {

// The tensors of one entry of `optimizer.state`.
// Each is null if the entry lacks it, or if the group's precision has no use for it.
struct StateTensors {
  py::object step, id, master, average, average_count;
  py::object buffers[kMaxStates], scales[kMaxStates];
  int buffer_count = 0;
  bool under_plain_keys = false;          // whether any buffer is, that could be narrow
  BlockOrder blocks = BlockOrder::kNone;  // what the keys of any coded buffers say
  // Whether the entry also has a key of ours that these leave out: a master or a random id that is
  // no longer wanted, or a plain buffer that a trainer wrote beside the encoded one.
  bool has_leftovers = false;

  void read(py::handle entry, const std::vector<Buffer>& keys, Precision precision);

  // Fills in the state's part of `operands`. False unless every array is as `arrays` describes it.
  bool try_bind(const View& param, Axes axes, Formats formats, BlockOrder order,
                const Arrays& arrays, Operands& operands) const;

  // The tensor for that position in Operands::arrays, which is not the input's or the output's.
  FO_INLINE py::handle at(int position) const {
    if (position < kFirstState) return position == kMaster ? master : average;
    return position < kFirstScales ? buffers[position - kFirstState]
                                   : scales[position - kFirstScales];
  }

  template <class Visit>
  FO_INLINE void for_each(Visit visit) {
    for (py::object* tensor : {&step, &id, &master, &average, &average_count}) {
      if (*tensor) visit(*tensor);
    }
    for (int k = 0; k < buffer_count; ++k) {
      if (buffers[k]) visit(buffers[k]);
      if (scales[k]) visit(scales[k]);
    }
  }
};

// Sets `address` if `tensor` is that array of `param`.
bool try_bind_array(py::handle tensor, const Array& array, const View& param, Axes axes,
                    void*& address);

// Sets `address` if `tensor` has that dtype, and the layout of `model`.
bool try_bind_like(py::handle tensor, DType dtype, const View& model, void*& address);

// Sets `address` if `tensor` is `size` elements of that dtype in a row, on `device`.
bool try_bind_flat(py::handle tensor, DType dtype, i64 size, Device device, void*& address);

}  // namespace fo
