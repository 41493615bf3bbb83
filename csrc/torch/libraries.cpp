#include "torch/libraries.h"

#include "vendor/platform.h"

namespace fo {
namespace {

// Never released, so that nothing touches Python at exit.
py::handle g_libraries, g_admit;

py::object helper(const char* name) { return g_libraries.attr(name); }

class TorchMultiplier final : public Multiplier {
 public:
  explicit TorchMultiplier(Device device)
      : device_(device),
        widens_(device.is_cpu() && helper("multiplies_in_float32")().cast<bool>()) {}

  // Otherwise torch's settings would decide in what precision float16 products are summed, and
  // some of AMD's GPUs flush float16 denormals.
  bool suits_float16() const override { return widens_; }

  void multiply(const Product& product) override {
    const py::gil_scoped_acquire gil;
    multiply_(tensor_of(product.out), tensor_of(product.left), tensor_of(product.right),
              tensor_of(product.addend), product.alpha, product.beta);
  }

  void add_to_diagonal(const Stack& squares, float term) override {
    const py::gil_scoped_acquire gil;
    helper("add_to_diagonal")(tensor_of(squares), term);
  }

 private:
  py::object tensor_of(const Stack& stack) const {
    const py::object matrices =
        borrow(stack.data, stack.dtype, device_, {stack.count, stack.rows, stack.columns},
               {stack.stride, stack.columns, 1});
    return stack.transposed ? matrices.attr("mT") : matrices;
  }

  Device device_;
  bool widens_;
  py::object multiply_ = helper("multiply");
};

}  // namespace

void connect_to_python(py::object libraries, py::object admit) {
  g_libraries = libraries.release();
  g_admit = admit.release();
}

void admit(int gpu) {
  if (vendor::kPlatform.is_portable) g_admit(gpu);
}

std::unique_ptr<Multiplier> multiplier_for(Device device) {
  if (!device.is_cpu()) {
    auto own = vendor::make_multiplier(device.gpu, current_stream(device.gpu), allocate_on_gpu);
    if (own) return own;
  }
  return std::make_unique<TorchMultiplier>(device);
}

NormalSource normal_source_for(Device device, u64 seed) {
  if (!device.is_cpu()) {
    NormalSource own = vendor::make_normal_source(device.gpu, current_stream(device.gpu), seed);
    if (own) return own;
  }
  return [device, draw = helper("normal_source")(device.gpu, seed)](float* out, i64 count) {
    const py::gil_scoped_acquire gil;
    draw(borrow(out, DType::kFloat32, device, {count}, {1}));
  };
}

std::string locate_library(const char* name) {
  const py::gil_scoped_acquire gil;
  return helper("locate")(name).cast<std::string>();
}

}  // namespace fo
