#include "torch/versions.h"

#include <pybind11/stl.h>

#include "torch/tensor_impl_probe.h"

namespace fo {
namespace {

// As positions in words: a c10::TensorImpl's pointer to its counter, and the count in that counter,
// which follows a vtable and the reference counts.
int g_counter_link = kUnknown;
constexpr int kCountWord = 2;

py::handle g_increment_version;

// Null for a subclass, for a tensor made in inference mode, and if the probe has found nothing.
FO_INLINE u32* version_of(py::handle tensor) {
  const u64 impl = g_counter_link == kUnknown ? 0 : impl_of(tensor);
  const u64 counter = impl ? word_of(impl, g_counter_link) : 0;
  return counter ? reinterpret_cast<u32*>(counter + kCountWord * sizeof(u64)) : nullptr;
}

}  // namespace

void probe_versions() {
  const py::module_ torch = py::module_::import("torch");
  g_increment_version =
      py::object(torch.attr("autograd").attr("graph").attr("increment_version")).release();
  const py::object tensor = torch.attr("empty")(1, py::arg("device") = "cpu");
  if (!impl_of(tensor) || tensor.attr("is_inference")().cast<bool>()) return;

  // These two aliases differ only in that the first shares the tensor's counter.
  const py::object shares = tensor.attr("detach")(), has_its_own = tensor.attr("data");
  const int link = g_storage_link + 3;
  const u64 counter = word_of(impl_of(tensor), link);
  if (counter == 0 || counter != word_of(impl_of(shares), link) ||
      counter == word_of(impl_of(has_its_own), link)) {
    return;
  }
  for (u32 version = 1; version <= 3; ++version) {
    g_increment_version(tensor);
    if (static_cast<u32>(word_of(counter, kCountWord)) != version) return;
  }
  g_counter_link = link;
}

void increment_versions(const py::list& tensors) {
  PyObject** items = PySequence_Fast_ITEMS(tensors.ptr());
  const Py_ssize_t size = PyList_GET_SIZE(tensors.ptr());
  std::vector<py::object> others;
  // An atomic addition waits for memory, so the counters are fetched first.
  for (Py_ssize_t at = 0; at < size; ++at) __builtin_prefetch(version_of(items[at]), 1);
  for (Py_ssize_t at = 0; at < size; ++at) {
    if (u32* count = version_of(items[at])) {
      __atomic_fetch_add(count, 1, __ATOMIC_RELAXED);
    } else {
      others.push_back(py::reinterpret_borrow<py::object>(items[at]));
    }
  }
  if (!others.empty()) g_increment_version(others);
}

}  // namespace fo
