#include "torch/tensor_impl_probe.h"

#include <cstdlib>
#include <string_view>

namespace fo {
namespace {

constexpr int kLinkWords = 4, kStorageWords = 8;
constexpr int kLineBytes = 64;

// More positions in words: of a storage's address and size.
int g_data_word = kUnknown, g_bytes_word = kUnknown;

u64 address_of(py::handle object) { return reinterpret_cast<u64>(object.ptr()); }

u64 address_behind(py::handle object) {
  return py::getattr(object, "_cdata", py::int_(0)).cast<u64>();
}

int find_word(u64 object, u64 target, int words = kLinkWords) {
  for (int position = 0; position < words; ++position) {
    if (word_of(object, position) == target) return position;
  }
  return kUnknown;
}

// The first word in which setting the flag sets exactly one bit.
void find_negative_bit(py::handle tensor, u64 impl, py::handle set_negative) {
  for (int position = 0; position < kTensorWords && g_flags_word == kUnknown; ++position) {
    set_negative(tensor, true);
    const u64 on = word_of(impl, position);
    set_negative(tensor, false);
    const u64 change = on ^ word_of(impl, position);
    if ((on & change) != 0 && __builtin_popcountll(change) == 1) {
      g_flags_word = position;
      g_negative_bit = change;
    }
  }
}

// To the second-level cache, which can have more misses in flight than the first.
void prefetch_lines(u64 address, int lines) {
  for (int line = 0; address != 0 && line < lines; ++line) {
    __builtin_prefetch(reinterpret_cast<const char*>(address) + line * kLineBytes, 0, 2);
  }
  asm volatile("");  // GCC drops the calls of a function that does nothing but prefetch
}

}  // namespace

void probe_torch() {
  const char* allowed = std::getenv("FUSED_OPTIM_TORCH_INTERNALS");
  if (allowed && std::string_view(allowed) == "0") return;
  const py::module_ torch = py::module_::import("torch");
  const py::object tensor = torch.attr("empty")(1237, py::arg("device") = "cpu");
  const u64 impl = address_behind(tensor);
  const u64 storage = address_behind(tensor.attr("untyped_storage")());
  if (!is_ordinary_tensor(tensor) || !impl || !storage) return;
  g_storage_link = find_word(impl, storage);
  if (g_storage_link != kUnknown) g_tensor_link = find_word(address_of(tensor), impl);
  g_data_word = find_word(storage, tensor.attr("data_ptr")().cast<u64>(), kStorageWords);
  g_bytes_word = find_word(storage, tensor.attr("nbytes").cast<u64>(), kStorageWords);
  const py::object set_negative = py::getattr(torch.attr("_C"), "_set_neg", py::none());
  if (!set_negative.is_none()) find_negative_bit(tensor, impl, set_negative);
}

u64 end_of_storage(py::handle tensor) {
  const u64 impl = g_data_word == kUnknown || g_bytes_word == kUnknown ? 0 : impl_of(tensor);
  if (const u64 storage = impl ? storage_of(impl) : 0) {
    return word_of(storage, g_data_word) + word_of(storage, g_bytes_word);
  }
  const py::object storage = tensor.attr("untyped_storage")();
  return storage.attr("data_ptr")().cast<u64>() + storage.attr("nbytes")().cast<u64>();
}

bool ask_if_negated(py::handle tensor) {
  return is_tensor(tensor) && tensor.attr("is_neg")().cast<bool>();
}

void prefetch_tensors(const std::vector<py::handle>& objects) {
  for (const py::handle object : objects) prefetch_lines(address_of(object), 1);
  for (const py::handle object : objects) prefetch_lines(impl_of(object), 4);
  for (const py::handle object : objects) {
    const u64 impl = impl_of(object);
    if (impl == 0) continue;
    prefetch_lines(storage_of(impl), 2);
    prefetch_lines(word_of(impl, g_storage_link + 1), 2);  // autograd's record, which has .grad
  }
}

void prefetch_dicts(const std::vector<py::handle>& objects) {
  for (const py::handle object : objects) {
    if (!object || !PyDict_Check(object.ptr())) continue;
    const void* table = reinterpret_cast<PyDictObject*>(object.ptr())->ma_keys;
    prefetch_lines(reinterpret_cast<u64>(table), 3);
  }
}

}  // namespace fo
