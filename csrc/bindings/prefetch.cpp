#include "bindings/prefetch.h"

namespace fo {
namespace {

constexpr int kUnknown = -1;
constexpr int kWordsSearched = 4;
constexpr int kLineBytes = 64;

// Positions, in words, of the pointers from a Python tensor to torch's and from that to its
// storage.
int g_tensor_link = kUnknown;
int g_storage_link = kUnknown;

const void* follow(const void* object, int link) {
  return static_cast<const void* const*>(object)[link];
}

int find_link(const void* object, const void* target) {
  for (int link = 0; link < kWordsSearched; ++link) {
    if (follow(object, link) == target) return link;
  }
  return kUnknown;
}

const void* address_behind(const py::object& object) {
  return reinterpret_cast<const void*>(py::getattr(object, "_cdata", py::int_(0)).cast<u64>());
}

void prefetch_lines(const void* address, int lines) {
  for (int line = 0; line < lines; ++line) {
    __builtin_prefetch(static_cast<const char*>(address) + line * kLineBytes);
  }
}

}  // namespace

void calibrate_prefetch() {
  const py::object tensor =
      py::module_::import("torch").attr("empty")(1, py::arg("device") = "cpu");
  const void* impl = address_behind(tensor);
  const void* storage = address_behind(tensor.attr("untyped_storage")());
  if (!impl || !storage) return;
  g_storage_link = find_link(impl, storage);
  if (g_storage_link != kUnknown) g_tensor_link = find_link(tensor.ptr(), impl);
}

void prefetch_tensors(const std::vector<py::handle>& objects) {
  if (g_tensor_link == kUnknown) return;
  const auto impl_of = [](py::handle object) {
    return object && is_ordinary_tensor(object) ? follow(object.ptr(), g_tensor_link) : nullptr;
  };
  for (const py::handle object : objects) prefetch_lines(object.ptr(), 1);
  for (const py::handle object : objects) {
    if (const void* impl = impl_of(object)) prefetch_lines(impl, 4);
  }
  for (const py::handle object : objects) {
    if (const void* impl = impl_of(object)) prefetch_lines(follow(impl, g_storage_link), 2);
  }
}

void prefetch_dicts(const std::vector<py::handle>& objects) {
  for (const py::handle object : objects) {
    if (object && PyDict_Check(object.ptr())) {
      prefetch_lines(reinterpret_cast<PyDictObject*>(object.ptr())->ma_keys, 2);
    }
  }
}

}  // namespace fo
