#include "planner/state_tensors.h"

#include "engine/frames.h"

namespace fo {
namespace {

bool try_bind_side(py::handle tensor, DType dtype, Space space, const View& param, void*& address) {
  View view;
  if (!try_view(tensor, view) || view.dtype != dtype || view.device != param.device ||
      !is_laid_out_as(view, space, param)) {
    return false;
  }
  address = view.data;
  return true;
}

}  // namespace

void StateTensors::read(py::handle entry, const std::vector<Buffer>& keys, Precision precision) {
  const auto& [step_key, id_key, low_key, copy_key, average_key] = EntryKeys::get();
  const bool narrow = precision.state != DType::kFloat32;
  step = find_in(entry, step_key);
  if (precision.averages) average = find_in(entry, average_key);
  Py_ssize_t found = 0;
  for (const Buffer& key : keys) {
    py::object& buffer = buffers[buffer_count];
    if (key.is_exact) {
      found += bool(buffer = find_in(entry, key.plain));
      buffer_count += 1;
      continue;
    }
    for (int order = 0; precision.state == DType::kUInt8 && !buffer && order < kBlockOrders;
         ++order) {
      if (blocks != BlockOrder::kNone && BlockOrder{order} != blocks) continue;
      if (!(buffer = find_in(entry, key.codes[order]))) continue;
      scales[buffer_count] = find_in(entry, key.scales[order]);
      blocks = BlockOrder{order};
    }
    if (!buffer && narrow) buffer = find_in(entry, key.bfloat16);
    if (!buffer && (buffer = find_in(entry, key.plain))) under_plain_keys = true;
    found += bool(buffer) + bool(scales[buffer_count]);
    buffer_count += 1;
  }

  found += bool(step) + bool(average);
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

bool StateTensors::try_bind(const View& param, Formats formats, BlockOrder order,
                            const std::vector<Buffer>& keys, u32 used, Operands& operands) const {
  if (has_leftovers || (master && !formats.has_master()) || (id && !formats.is_random())) {
    return false;
  }
  void *step_address, *id_address = nullptr;
  if (!try_bind_flat(step, DType::kFloat32, 1, param.device, step_address)) return false;
  if (formats.is_random() && !try_bind_flat(id, DType::kInt32, 1, param.device, id_address)) {
    return false;
  }
  operands.step = static_cast<float*>(step_address);
  operands.id = static_cast<u32*>(id_address);

  void** arrays = operands.arrays;
  if (formats.has_master() && !try_bind_like(master, formats.master(), param, arrays[kMaster])) {
    return false;
  }
  if (average && !try_bind_like(average, formats.plain(), param, arrays[kAverage])) return false;
  if (under_plain_keys && size_of(formats.state) < 4) return false;
  if (formats.has_scales() && order != blocks) return false;
  const i64 count = blocks_in(param.size);
  for (int k = 0; k < buffer_count; ++k) {
    if (!(used >> k & 1)) continue;
    void*& address = arrays[kFirstState + k];
    if (keys[k].space != Space::kElements) {
      if (!try_bind_side(buffers[k], formats.plain(), keys[k].space, param, address)) return false;
      continue;
    }
    if (!try_bind_like(buffers[k], formats.state_at(k), param, address)) return false;
    if (formats.has_scales() && !keys[k].is_exact &&
        !try_bind_flat(scales[k], DType::kInt16, count, param.device, arrays[kFirstScales + k])) {
      return false;
    }
  }
  return true;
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
