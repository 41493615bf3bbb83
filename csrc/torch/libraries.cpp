#include "torch/libraries.h"

#include "cuda/backend.h"

namespace fo {
namespace {

py::object helper(const char* name) {
  return py::module_::import("fused_optim._runtime.libraries").attr(name);
}

py::tuple describe(const Stack& stack) {
  return py::make_tuple(py::memoryview::from_memory(stack.data, stack.count * stack.stride * 2),
                        stack.dtype == DType::kFloat16,
                        py::make_tuple(stack.count, stack.rows, stack.columns), stack.stride,
                        stack.transposed);
}

class TorchMultiplier final : public Multiplier {
 public:
  bool is_as_fast_in_float16() const override { return multiplies_in_float32_; }

  void multiply(const Product& product) override {
    const py::gil_scoped_acquire gil;
    multiply_(describe(product.out), describe(product.left), describe(product.right),
              describe(product.addend), product.alpha, product.beta);
  }

  void add_to_diagonal(const Stack& squares, float term) override {
    const py::gil_scoped_acquire gil;
    helper("add_to_diagonal")(describe(squares), term);
  }

 private:
  py::object multiply_ = helper("multiply");
  bool multiplies_in_float32_ = helper("multiplies_in_float32")().cast<bool>();
};

}  // namespace

std::unique_ptr<Multiplier> multiplier_for(Device device) {
  if (device.is_cpu()) return std::make_unique<TorchMultiplier>();
  return cuda::make_multiplier(device.gpu, current_stream(device.gpu));
}

NormalSource normal_source_for(Device device, u64 seed) {
  if (!device.is_cpu()) {
    return cuda::make_normal_source(device.gpu, current_stream(device.gpu), seed);
  }
  return [draw = helper("normal_source")(seed)](float* out, i64 count) {
    const py::gil_scoped_acquire gil;
    draw(py::memoryview::from_memory(out, count * sizeof(float)));
  };
}

std::string locate_library(const char* name) {
  const py::gil_scoped_acquire gil;
  return helper("locate")(name).cast<std::string>();
}

}  // namespace fo
