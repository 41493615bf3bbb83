#include "torch/tensor_impl_reader.h"

#include <algorithm>

#include "torch/tensor_impl_probe.h"

namespace fo {
namespace {

// Before raising this, compare the two structs below with that release's TensorImpl.h and
// StorageImpl.h, and check that data_ptr() depends on nothing new.
constexpr std::pair<int, int> kNewestTorch{2, 16};

constexpr u64 kInlineDims = 5;

// The end of a c10::TensorImpl.
struct __attribute__((may_alias)) TensorFields {
  u64 ndim;
  std::int64_t shape[kInlineDims], strides[kInlineDims];
  i64 offset, size;
  u64 traits, dispatch_keys;
};

// The start of a c10::StorageImpl.
struct __attribute__((may_alias)) StorageFields {
  u64 header[2];
  char* data;
  u64 owner[3], bytes;
  u8 flags[3];
  // Either is set if it is copy-on-write, or may not be touched. The flag that says so is the first
  // before torch 2.16 and the second from then on, and the other is never set without it.
  u8 care[2];

  bool needs_care() const { return care[0] | care[1]; }
};

struct Kind {
  u64 traits, dispatch_keys;  // a free place has no keys
  DType dtype;
  Device device;
};

constexpr int kKindBits = 10;
constexpr u32 kPlaces = 1 << kKindBits;

Kind g_kinds[kPlaces];
u32 g_kind_count = 0;

// Where the fields start in a TensorImpl, 0 if unknown; and the vtable of one that is no subclass.
u64 g_fields_offset = 0;
u64 g_plain_vtable = 0;

const TensorFields* fields_of(u64 impl) {
  return reinterpret_cast<const TensorFields*>(impl + g_fields_offset);
}

const StorageFields* storage_fields_of(u64 impl) {
  return reinterpret_cast<const StorageFields*>(storage_of(impl));
}

// The tensor's c10::TensorImpl, or 0 unless its fields alone describe memory that may be written.
FO_INLINE u64 everyday_impl(py::handle object) {
  const u64 impl = g_fields_offset == 0 ? 0 : impl_of(object);
  if (impl == 0 || word_of(impl, 0) != g_plain_vtable) return 0;
  const TensorFields& tensor = *fields_of(impl);
  const StorageFields* storage = storage_fields_of(impl);
  const bool has_memory = tensor.size > 0 && storage && storage->data && !storage->needs_care();
  return has_memory && tensor.ndim <= kInlineDims ? impl : 0;
}

// Its place in the table, or the free one that it would take.
FO_INLINE Kind& kind_of(const TensorFields& tensor) {
  const u64 hash = (tensor.traits + 3 * tensor.dispatch_keys) * 0x9e3779b97f4a7c15;
  for (u64 place = hash >> (64 - kKindBits);; ++place) {
    Kind& kind = g_kinds[place % kPlaces];
    if (kind.dispatch_keys == 0 ||
        (kind.traits == tensor.traits && kind.dispatch_keys == tensor.dispatch_keys)) {
      return kind;
    }
  }
}

FO_INLINE View read_view(u64 impl, DType dtype, Device device) {
  const TensorFields& tensor = *fields_of(impl);
  return {storage_fields_of(impl)->data + tensor.offset * size_of(dtype),
          tensor.shape,
          tensor.strides,
          static_cast<int>(tensor.ndim),
          tensor.size,
          dtype,
          device};
}

bool agrees_with(u64 impl, const View& view) {
  const View read = read_view(impl, view.dtype, view.device);
  return read.data == view.data && read.shape == view.shape && read.strides == view.strides &&
         read.ndim == view.ndim && read.size == view.size;
}

bool is_known_release(const py::module_& torch) {
  const py::list parts = py::str(torch.attr("__version__")).attr("split")(".");
  return std::pair(py::int_(parts[0]).cast<int>(), py::int_(parts[1]).cast<int>()) <= kNewestTorch;
}

// Whether each field of a probe holds what torch says of it, and changes when that does.
bool passes_checks(const py::module_& torch, py::handle probe, const View& view) {
  const u64 impl = everyday_impl(probe);
  if (impl == 0 || !agrees_with(impl, view)) return false;
  const u64 bytes = probe.attr("untyped_storage")().attr("nbytes")().cast<u64>();
  if (storage_fields_of(impl)->bytes != bytes) return false;
  const py::object integers = probe.attr("view")(torch.attr("int32"));
  const py::object elsewhere = torch.attr("empty")(1, py::arg("device") = "meta");
  const TensorFields &own = *fields_of(impl), &of_integers = *fields_of(impl_of(integers));
  if (u16(own.traits) == u16(of_integers.traits) ||
      own.dispatch_keys == fields_of(impl_of(elsewhere))->dispatch_keys) {
    return false;
  }
  const py::object copy_on_write = probe.attr("_lazy_clone")();
  return everyday_impl(probe) == 0;
}

}  // namespace

void check_field_reader() {
  const py::module_ torch = py::module_::import("torch");
  const py::object probe =
      torch.attr("empty")(99, py::arg("dtype") = torch.attr("float32"), py::arg("device") = "cpu")
          .attr("as_strided")(py::make_tuple(2, 3), py::make_tuple(13, 4), 7);
  View view;
  const u64 impl = impl_of(probe);
  if (impl == 0 || !is_known_release(torch) || !try_view(probe, view)) return;
  // DLPack's shape points into the TensorImpl.
  const u64 offset = reinterpret_cast<u64>(view.shape) - offsetof(TensorFields, shape) - impl;
  if (offset > sizeof(u64) * kTensorWords - sizeof(TensorFields)) return;
  g_fields_offset = offset;
  g_plain_vtable = word_of(impl, 0);
  if (!passes_checks(torch, probe, view)) g_fields_offset = 0;
}

bool is_field_reader_in_use() { return g_fields_offset != 0; }

bool try_view_from_fields(py::handle object, View& view) {
  const u64 impl = everyday_impl(object);
  if (impl == 0) return false;
  const Kind& kind = kind_of(*fields_of(impl));
  if (kind.dispatch_keys == 0) return false;
  view = read_view(impl, kind.dtype, kind.device);
  const u64 end = (fields_of(impl)->offset + view.size) * size_of(kind.dtype);
  return end <= storage_fields_of(impl)->bytes;
}

void learn_kind(py::handle object, const View& view) {
  const u64 impl = everyday_impl(object);
  if (impl == 0 || !agrees_with(impl, view)) return;
  if (++g_kind_count > kPlaces / 2) {
    std::fill_n(g_kinds, kPlaces, Kind{});
    g_kind_count = 1;
  }
  const TensorFields& tensor = *fields_of(impl);
  kind_of(tensor) = {tensor.traits, tensor.dispatch_keys, view.dtype, view.device};
}

}  // namespace fo
