// Describing an everyday tensor from torch's own fields, with no call into torch.
//
// A tensor's kind is its dtype, device, flags and dispatch keys. The first of each kind is
// described by DLPack, and later ones are read here only if the fields then gave the same answer.
#pragma once

#include "torch/tensors.h"

namespace fo {

// Call once, after probe_torch. On a torch whose fields are not known to be where they are declared
// here, every tensor is left to DLPack.
void check_field_reader();

bool is_field_reader_in_use();

// False unless it has a known kind, at most five dimensions, and enough memory, which needs nothing
// of torch before it is written.
bool try_view_from_fields(py::handle object, View& view);

// Lets later tensors of this kind be read here, if the fields agree with `view`, which is DLPack's.
void learn_kind(py::handle object, const View& view);

}  // namespace fo
