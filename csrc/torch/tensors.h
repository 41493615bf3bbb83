// torch's tensors and streams, seen through DLPack's C exchange API. Everything needs the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include "core/operands.h"
#include "core/view.h"

namespace fo {

namespace py = pybind11;

// Call once, before anything else here. Throws ImportError if torch is too old.
void connect_to_torch();

// A string for fast lookups, which lives as long as the process.
py::handle intern(const char* text);

// dict[key], or null.
FO_INLINE py::object find_in(py::handle dict, py::handle key) {
  PyObject* value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (!value && PyErr_Occurred()) throw py::error_already_set();
  return py::reinterpret_borrow<py::object>(value);
}

// Set by connect_to_torch. They are here so that the tests below, which a step makes a dozen times
// for each parameter, can be inlined.
inline PyTypeObject *g_tensor_type, *g_parameter_type;

inline bool is_tensor(py::handle object) { return PyObject_TypeCheck(object.ptr(), g_tensor_type); }

// Whether it is a torch.Tensor or a Parameter, and no other subclass.
FO_INLINE bool is_ordinary_tensor(py::handle object) {
  return Py_TYPE(object.ptr()) == g_tensor_type || Py_TYPE(object.ptr()) == g_parameter_type;
}

// False unless `object`, which may be null, is a tensor of a dtype and device that the kernels
// know, whose storage has room for all its elements. The view's shape and strides are good only
// until Python code next runs.
bool try_view(py::handle object, View& view);

FO_INLINE bool try_view_floats(py::handle object, View& view) {
  return try_view(object, view) && is_float(view.dtype);
}

// The memory of a tensor made to take a result. Throws unless it has that size and device.
void* result_memory(py::handle tensor, Device device, i64 bytes);

// A tensor of floats over memory that the caller keeps alive.
py::object borrow(void* data, DType dtype, Device device, std::vector<std::int64_t> shape,
                  std::vector<std::int64_t> strides);

void* current_stream(int gpu);

// A float64 copy of a one-element tensor, on `device`.
py::object copy_as_double(py::handle tensor, Device device);

py::object empty_doubles(i64 count, Device device);

// The Context's source of workspace. It takes the GIL for itself.
std::shared_ptr<void> allocate_on_gpu(int gpu, std::size_t bytes);

}  // namespace fo
