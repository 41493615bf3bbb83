// A TransferQueue whose copies are made by a Python object.
#pragma once

#include <memory>

#include "backend/transfer_queue.h"
#include "torch/tensors.h"

namespace fo {

// `queue` has TransferQueue's methods, but for gpu(), whose place `backend` takes. It is given each
// copy as (to, from, bytes).
std::unique_ptr<TransferQueue> make_python_queue(py::object queue,
                                                 std::unique_ptr<Backend> backend);

}  // namespace fo
