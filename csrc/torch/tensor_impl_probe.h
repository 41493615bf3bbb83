// Shortcuts that look into torch's objects, at positions found by probing a tensor at import.
// Where the probe finds nothing, or FUSED_OPTIM_TORCH_INTERNALS=0 turns it off, each does the slow
// thing or nothing, and so do tensor_impl_reader.h and versions.h.
#pragma once

#include <cstring>
#include <vector>

#include "torch/tensors.h"

namespace fo {

// Call once, after connect_to_torch.
void probe_torch();

// What the probe finds, as positions in words: the pointer from Python's tensor to torch's, and the
// pointer from torch's tensor to its storage.
inline constexpr int kUnknown = -1;
inline int g_tensor_link = kUnknown, g_storage_link = kUnknown;
// The same of the flags that have the negative bit.
inline int g_flags_word = kUnknown;
inline u64 g_negative_bit = 0;

// A c10::TensorImpl takes at most this many 8-byte words.
inline constexpr int kTensorWords = 26;

FO_INLINE u64 word_of(u64 object, int position) {
  u64 word;
  std::memcpy(&word, reinterpret_cast<const char*>(object) + position * sizeof word, sizeof word);
  return word;
}

// The address of the c10::TensorImpl behind an ordinary tensor; 0 if it cannot be found.
FO_INLINE u64 impl_of(py::handle object) {
  const bool is_known = g_tensor_link != kUnknown && object && is_ordinary_tensor(object);
  return is_known ? word_of(reinterpret_cast<u64>(object.ptr()), g_tensor_link) : 0;
}

// The address of a c10::TensorImpl's c10::StorageImpl; 0 if it has none.
FO_INLINE u64 storage_of(u64 impl) { return word_of(impl, g_storage_link); }

// The address just past a tensor's storage, which anyone may have shrunk or freed.
u64 end_of_storage(py::handle tensor);

bool ask_if_negated(py::handle tensor);

// Whether torch holds the negatives of the tensor's values, which a View cannot tell. Asking torch
// lets go of the GIL, which another thread may then keep for milliseconds, so this looks at the
// flag first.
FO_INLINE bool is_negated(py::handle tensor) {
  const u64 impl = g_flags_word == kUnknown ? 0 : impl_of(tensor);
  if (impl && !(word_of(impl, g_flags_word) & g_negative_bit)) return false;
  return ask_if_negated(tensor);
}

// A tensor's description lies at the end of a chain of three objects (Python's, torch's, the
// storage's), and waiting for each link in turn would be half of a step's host time. Taking one
// link of many chains at once lets the waits overlap. Both pass over null and other objects.
void prefetch_tensors(const std::vector<py::handle>& objects);
void prefetch_dicts(const std::vector<py::handle>& objects);

// Enough tensors for the waits to overlap, and few enough to stay in the cache.
inline constexpr std::size_t kPrefetchBatch = 16;

}  // namespace fo
