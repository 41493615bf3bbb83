// Batched products through cuBLASLt. Unlike cuBLAS's older interface it adds to one matrix and
// writes another, and takes a stream and a workspace with each call, so threads can share a handle.
#include "cuda/context.h"
#include "cuda/library.h"

namespace fo::cuda {
namespace {

constexpr std::size_t kWorkspaceBytes = 32 << 20;  // what NVIDIA recommends for Hopper

using Api = CublasApi;
using Handle = std::unique_ptr<void, int (*)(void*)>;

void check_cublas(int status) {
  if (status == 0) return;
  throw std::runtime_error(std::string("cuBLAS failed: ") +
                           opened<Api>().cublasLtGetStatusString(status));
}

template <class Create, class... Arguments>
Handle make(Create create, int (*destroy)(void*), Arguments... arguments) {
  void* object;
  check_cublas(create(&object, arguments...));
  return {object, destroy};
}

template <class T, class Setter>
void set(Setter setter, const Handle& object, int attribute, T value) {
  check_cublas(setter(object.get(), attribute, &value, sizeof(T)));
}

// cuBLAS is column-major, so it sees each matrix transposed.
Handle layout_of(const Api& api, const Stack& stack) {
  Handle layout = make(api.cublasLtMatrixLayoutCreate, api.cublasLtMatrixLayoutDestroy,
                       Api::kBFloat16, stack.columns, stack.rows, stack.columns);
  set<std::int32_t>(api.cublasLtMatrixLayoutSetAttribute, layout, Api::kBatchCount, stack.count);
  set<std::int64_t>(api.cublasLtMatrixLayoutSetAttribute, layout, Api::kBatchStride, stack.stride);
  return layout;
}

// The transpose of the result is the product of the transposes, in the other order.
void multiply(const Product& product, void* handle, void* workspace, void* stream) {
  const Api& api = opened<Api>();
  const Stack &a = product.right, &b = product.left;
  const Handle operation = make(api.cublasLtMatmulDescCreate, api.cublasLtMatmulDescDestroy,
                                Api::kComputeFloat32, Api::kFloat32);
  for (const auto& [attribute, stack] : {std::pair(Api::kTransposeA, a), {Api::kTransposeB, b}}) {
    set<std::int32_t>(api.cublasLtMatmulDescSetAttribute, operation, attribute,
                      stack.transposed ? Api::kTransposed : Api::kAsItIs);
  }
  const Handle of_a = layout_of(api, a), of_b = layout_of(api, b),
               of_out = layout_of(api, product.out);

  const Handle wishes =
      make(api.cublasLtMatmulPreferenceCreate, api.cublasLtMatmulPreferenceDestroy);
  const auto wish = api.cublasLtMatmulPreferenceSetAttribute;
  set<std::uint64_t>(wish, wishes, Api::kMaxWorkspace, kWorkspaceBytes);
  set<std::uint32_t>(wish, wishes, Api::kReductions, Api::kReduceInFloat32);
  alignas(8) u8 choice[Api::kHeuristicBytes];
  int found = 0;
  check_cublas(api.cublasLtMatmulAlgoGetHeuristic(handle, operation.get(), of_a.get(), of_b.get(),
                                                  of_out.get(), of_out.get(), wishes.get(), 1,
                                                  choice, &found));
  if (found == 0) throw std::runtime_error("cuBLAS has no bfloat16 product for this GPU or shape");

  check_cublas(api.cublasLtMatmul(
      handle, operation.get(), &product.alpha, a.data, of_a.get(), b.data, of_b.get(),
      &product.beta, product.addend.data, of_out.get(), product.out.data, of_out.get(),
      choice + Api::kAlgorithmOffset, workspace, kWorkspaceBytes, stream));
}

}  // namespace

void* Context::cublas(int gpu) {
  const Api& api = opened<Api>();
  const std::lock_guard lock(mutex_);
  void*& handle = cublas_handles_[gpu];
  if (!handle) {
    const OnDevice on_device(gpu);
    check_cublas(api.cublasLtCreate(&handle));
  }
  return handle;
}

Multiplier make_multiplier(int gpu, void* stream) {
  Context& context = Context::instance();
  return [gpu, stream, handle = context.cublas(gpu),
          workspace = context.workspace(gpu, kWorkspaceBytes)](const Product& product) {
    const Context::OnDevice on_device(gpu);
    multiply(product, handle, workspace.get(), stream);
  };
}

}  // namespace fo::cuda
