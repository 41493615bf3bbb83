#include "planner/state_tensors.h"

namespace fo {
namespace {

bool try_bind_side(py::handle tensor, DType dtype, Space space, const View& param, Axes axes,
                   void*& address) {
  View view;
  if (!try_view(tensor, view) || view.dtype != dtype || view.device != param.device ||
      !is_laid_out_as(view, space, param, axes)) {
    return false;
  }
  address = view.data;
  return true;
}

}  // namespace

void StateTensors::read(py::handle entry, const std::vector<Buffer>& keys, Precision precision) {
  const auto& [step_key, id_key, low_key, copy_key, average_key, count_key] = EntryKeys::get();
  const bool narrow = precision.state != Encoding::kPlain;
  step = find_in(entry, step_key);
  if (precision.averages) average = find_in(entry, average_key);
  if (precision.warms_up) average_count = find_in(entry, count_key);
  Py_ssize_t found = 0;
  for (const Buffer& key : keys) {
    py::object& buffer = buffers[buffer_count];
    if (key.fixed) {
      if (key.fixed == Encoding::kBFloat16) buffer = find_in(entry, key.bfloat16);
      found += buffer || (buffer = find_in(entry, key.plain));
      buffer_count += 1;
      continue;
    }
    for (int order = 0; is_coded(precision.state) && !buffer && order < kBlockOrders; ++order) {
      if (blocks != BlockOrder::kNone && BlockOrder{order} != blocks) continue;
      const Buffer::CodedKeys& coded = key.keys_in(precision.state, order);
      if (!(buffer = find_in(entry, coded.codes))) continue;
      scales[buffer_count] = find_in(entry, coded.scales);
      blocks = BlockOrder{order};
    }
    if (!buffer && narrow) buffer = find_in(entry, key.bfloat16);
    if (!buffer && (buffer = find_in(entry, key.plain))) under_plain_keys = true;
    found += bool(buffer) + bool(scales[buffer_count]);
    buffer_count += 1;
  }

  found += bool(step) + bool(average) + bool(average_count);
  // An entry with no key left, as that of a float32 parameter, is spared the remaining lookups.
  const auto is_exhausted = [&] { return found == PyDict_GET_SIZE(entry.ptr()); };
  if (precision.may_be_random() && !is_exhausted()) found += bool(id = find_in(entry, id_key));
  if (precision.master && !is_exhausted()) {
    if (!(master = find_in(entry, low_key))) master = find_in(entry, copy_key);
    found += bool(master);
  }
  if (is_exhausted()) return;
  const auto is_left_out = [&](py::handle key, py::handle taken) {
    const py::object value = find_in(entry, key);
    return value && !value.is_none() && !value.is(taken);
  };
  has_leftovers =
      is_left_out(id_key, id) || is_left_out(low_key, master) || is_left_out(copy_key, master);
  for (int k = 0; k < buffer_count; ++k) has_leftovers |= is_left_out(keys[k].plain, buffers[k]);
}

bool StateTensors::try_bind(const View& param, Axes axes, Formats formats, BlockOrder order,
                            const Arrays& arrays, Operands& operands) const {
  if (has_leftovers || (master && !formats.has_master()) || (id && !formats.is_random())) {
    return false;
  }
  void *step_address, *id_address = nullptr, *count_address = nullptr;
  if (!try_bind_flat(step, DType::kFloat32, 1, param.device, step_address)) return false;
  if (formats.is_random() && !try_bind_flat(id, DType::kInt32, 1, param.device, id_address)) {
    return false;
  }
  if (average_count &&
      !try_bind_flat(average_count, DType::kFloat32, 1, param.device, count_address))
    return false;
  operands.averaged = static_cast<float*>(count_address);
  operands.step = static_cast<float*>(step_address);
  operands.id = static_cast<u32*>(id_address);

  if (under_plain_keys && formats.state != Encoding::kPlain) return false;
  if (formats.has_scales() && order != blocks) return false;
  for (const Array& array : arrays) {
    if (!array.is_state || (array.role == kAverages && !average)) continue;
    void*& address = operands.arrays[array.position];
    if (!try_bind_array(at(array.position), array, param, axes, address)) return false;
  }
  return true;
}

bool try_bind_array(py::handle tensor, const Array& array, const View& param, Axes axes,
                    void*& address) {
  if (array.extent == Extent::kEachElement) {
    return try_bind_like(tensor, array.dtype, param, address);
  }
  if (array.extent == Extent::kSide) {
    return try_bind_side(tensor, array.dtype, array.space, param, axes, address);
  }
  return try_bind_flat(tensor, array.dtype, array.items_for(param.size), param.device, address);
}

bool try_bind_like(py::handle tensor, DType dtype, const View& model, void*& address) {
  View view;
  if (!try_view(tensor, view) || view.dtype != dtype || !is_laid_out_like(view, model))
    return false;
  address = view.data;
  return true;
}

bool try_bind_flat(py::handle tensor, DType dtype, i64 size, Device device, void*& address) {
  View view;
  if (!try_view(tensor, view) || view.dtype != dtype || view.size != size ||
      view.device != device || !is_row_major(view)) {
    return false;
  }
  address = view.data;
  return true;
}

}  // namespace fo
