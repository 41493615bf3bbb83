#include "torch/tensors.h"

#include <dlpack.h>

#include "torch/tensor_impl_probe.h"
#include "torch/tensor_impl_reader.h"
#include "vendor/platform.h"

namespace fo {
namespace {

// References that are never released, so that nothing touches Python at exit.
struct Torch {
  const DLPackExchangeAPI* api;
  py::handle default_dispatch, empty, uint8, float64;
  py::handle dispatch_name, sparse_name, empty_keywords;
} g_torch;

// A subclass that takes over dispatch, as DTensor does, gives its memory its own meaning.
bool is_plain_tensor(py::handle object) {
  // DLPack refuses a sparse tensor too, but by an exception that takes most of a millisecond.
  if (is_ordinary_tensor(object))
    return !py::getattr(object, g_torch.sparse_name).is(py::handle(Py_True));
  return is_tensor(object) && g_torch.default_dispatch.is(
                                  py::getattr(py::type::handle_of(object), g_torch.dispatch_name));
}

bool read_dtype(DLDataType type, DType& dtype) {
  switch (type.code << 8 | type.bits) {
    case kDLFloat << 8 | 32: dtype = DType::kFloat32; return true;
    case kDLBfloat << 8 | 16: dtype = DType::kBFloat16; return true;
    case kDLFloat << 8 | 16: dtype = DType::kFloat16; return true;
    case kDLFloat << 8 | 64: dtype = DType::kFloat64; return true;
    case kDLUInt << 8 | 8: dtype = DType::kUInt8; return true;
    case kDLInt << 8 | 16: dtype = DType::kInt16; return true;
    case kDLInt << 8 | 32: dtype = DType::kInt32; return true;
    default: return false;
  }
}

DLDeviceType gpu_type() { return vendor::kPlatform.is_rocm ? kDLROCM : kDLCUDA; }

bool read_device(DLDevice given, Device& device) {
  device.gpu = given.device_type == gpu_type() ? given.device_id : -1;
  return given.device_type == gpu_type() || given.device_type == kDLCPU;
}

bool describe(py::handle object, DLTensor& tensor, View& view) {
  if (!object || !is_plain_tensor(object)) return false;
  if (g_torch.api->dltensor_from_py_object_no_sync(object.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return false;
  }
  view.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  view.shape = tensor.shape;
  view.strides = tensor.strides;
  view.ndim = tensor.ndim;
  view.size = 1;
  for (int dim = 0; dim < tensor.ndim; ++dim) view.size *= tensor.shape[dim];
  return read_device(tensor.device, view.device);
}

bool try_view_through_dlpack(py::handle object, View& view) {
  DLTensor tensor;
  if (!describe(object, tensor, view) || !read_dtype(tensor.dtype, view.dtype)) return false;
  const u64 end = reinterpret_cast<u64>(view.data) + view.size * size_of(view.dtype);
  if (view.size > 0 && (!view.data || end > end_of_storage(object))) return false;
  learn_kind(object, view);
  return true;
}

py::object device_object(Device device) {
  return device.is_cpu() ? py::object(py::str("cpu")) : py::object(py::int_(device.gpu));
}

py::object empty(i64 count, py::handle dtype, Device device) {
  const py::object size = py::int_(count), place = device_object(device);
  PyObject* arguments[] = {size.ptr(), dtype.ptr(), place.ptr()};
  auto tensor = py::reinterpret_steal<py::object>(
      PyObject_Vectorcall(g_torch.empty.ptr(), arguments, 1, g_torch.empty_keywords.ptr()));
  if (!tensor) throw py::error_already_set();
  return tensor;
}

}  // namespace

void connect_to_torch() {
  const py::module_ torch = py::module_::import("torch");
  const auto keep = [](py::object object) { return object.release(); };
  const py::handle tensor = keep(torch.attr("Tensor"));

  const py::object capsule = py::getattr(tensor, "__dlpack_c_exchange_api__", py::none());
  const DLPackExchangeAPIHeader* header = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) {
    header = capsule.cast<py::capsule>().get_pointer<DLPackExchangeAPIHeader>();
  }
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  g_torch.api = reinterpret_cast<const DLPackExchangeAPI*>(header);
  if (!g_torch.api || !g_torch.api->dltensor_from_py_object_no_sync) {
    throw py::import_error(
        "fused-optim needs torch 2.10 or later, for its DLPack exchange API; "
        "this is torch " +
        std::string(py::str(torch.attr("__version__"))));
  }

  g_tensor_type = reinterpret_cast<PyTypeObject*>(tensor.ptr());
  g_parameter_type =
      reinterpret_cast<PyTypeObject*>(keep(torch.attr("nn").attr("Parameter")).ptr());
  g_torch.dispatch_name = intern("__torch_dispatch__");
  g_torch.sparse_name = intern("is_sparse");
  g_torch.default_dispatch = keep(tensor.attr(g_torch.dispatch_name));
  g_torch.empty = keep(torch.attr("empty"));
  g_torch.uint8 = keep(torch.attr("uint8"));
  g_torch.float64 = keep(torch.attr("float64"));
  g_torch.empty_keywords = keep(py::make_tuple(intern("dtype"), intern("device")));
}

py::handle intern(const char* text) {
  PyObject* string = PyUnicode_InternFromString(text);
  if (!string) throw py::error_already_set();
  return string;
}

bool try_view(py::handle object, View& view) {
  return try_view_from_fields(object, view) || try_view_through_dlpack(object, view);
}

void* result_memory(py::handle object, Device device, i64 bytes) {
  DLTensor tensor;
  View view;
  if (!describe(object, tensor, view) || !tensor.data || view.device != device || !is_dense(view) ||
      view.size * (tensor.dtype.bits / 8) != bytes) {
    throw std::runtime_error("fused-optim could not allocate a plain tensor for a result");
  }
  return view.data;
}

py::object borrow(void* data, DType dtype, Device device, std::vector<std::int64_t> shape,
                  std::vector<std::int64_t> strides) {
  struct Borrowed : DLManagedTensorVersioned {
    std::vector<std::int64_t> shape, strides;
  };
  auto* managed = new Borrowed{{}, std::move(shape), std::move(strides)};
  managed->version = {DLPACK_MAJOR_VERSION, 0};
  managed->deleter = [](DLManagedTensorVersioned* self) { delete static_cast<Borrowed*>(self); };
  const u8 code = dtype == DType::kBFloat16 ? kDLBfloat : kDLFloat;
  managed->dl_tensor = {data,
                        device.is_cpu() ? DLDevice{kDLCPU, 0} : DLDevice{gpu_type(), device.gpu},
                        static_cast<int>(managed->shape.size()),
                        {code, static_cast<u8>(8 * size_of(dtype)), 1},
                        managed->shape.data(),
                        managed->strides.data(),
                        0};
  void* tensor;
  if (g_torch.api->managed_tensor_to_py_object_no_sync(managed, &tensor) != 0) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(static_cast<PyObject*>(tensor));
}

void* current_stream(int gpu) {
  // On ROCm, DLPack's answer has been reported wrong while a graph is captured (pytorch#175432).
  if (vendor::kPlatform.is_portable) {
    const py::object stream = py::module_::import("torch.cuda").attr("current_stream")(gpu);
    return reinterpret_cast<void*>(stream.attr("cuda_stream").cast<std::uintptr_t>());
  }
  void* stream = nullptr;
  if (g_torch.api->current_work_stream(kDLCUDA, gpu, &stream) != 0) throw py::error_already_set();
  return stream;
}

py::object empty_doubles(i64 count, Device device) { return empty(count, g_torch.float64, device); }

py::object copy_as_double(py::handle tensor, Device device) {
  return tensor.attr("detach")().attr("to")(device_object(device), g_torch.float64,
                                            py::arg("copy") = true);
}

// Through Python, so that running out raises the torch.OutOfMemoryError that trainers catch.
std::shared_ptr<void> allocate_on_gpu(int gpu, std::size_t bytes) {
  const py::gil_scoped_acquire gil;
  py::object tensor = empty(static_cast<i64>(bytes), g_torch.uint8, {gpu});
  void* memory = result_memory(tensor, {gpu}, static_cast<i64>(bytes));
  return {memory, [owner = tensor.release()](void*) {
            const py::gil_scoped_acquire gil;
            owner.dec_ref();
          }};
}

}  // namespace fo
