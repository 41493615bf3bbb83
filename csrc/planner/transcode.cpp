#include "planner/transcode.h"

#include "engine/list_passes.h"
#include "planner/call.h"
#include "planner/state_tensors.h"

namespace fo {
namespace {

using Direction = Transcode::Direction;

void require(bool condition) {
  if (!condition) throw py::type_error("the kernels cannot convert these tensors");
}

class Conversion : Call {
 public:
  Conversion(py::handle plain, int threads) : Call(threads) {
    require(try_view(plain, plain_) && plain_.dtype == DType::kFloat32 && is_dense(plain_));
    operands_.arrays[kInput] = plain_.data;
    operands_.size = plain_.size;
  }

  void of_state(Encoding encoding, py::handle codes, py::handle scales, Transcode::Args args) {
    require(is_coded(encoding));
    for (const Array& array : buffer_arrays(0, Space::kElements, encoding, DType::kFloat32, {})) {
      const py::handle tensor = array.position == kFirstState ? codes : scales;
      require(try_bind_array(tensor, array, plain_, {}, operands_.arrays[array.position]));
    }
    run({DType::kFloat32, DType::kFloat32, encoding}, args);
  }

  void of_weights(py::handle param, py::handle master, Direction direction) {
    View weights;
    require(try_view_floats(param, weights) && size_of(weights.dtype) == 2);
    const Formats formats{DType::kFloat32, weights.dtype, Encoding::kPlain, Rounding::kWithMaster};
    require(try_bind_like(param, weights.dtype, plain_, operands_.arrays[kOutput]) &&
            try_bind_like(master, formats.master(), plain_, operands_.arrays[kMaster]));
    run(formats, {direction, true});
  }

 private:
  void run(Formats formats, Transcode::Args args) {
    work_on(plain_.device).add(nullptr, formats, 0, operands_);
    for_each_worklist([&](std::size_t at) { transcode(worklists_[at], args); });
  }

  View plain_;
  Operands operands_{};
};

}  // namespace

void encode_state(py::handle plain, Encoding encoding, py::handle codes, py::handle scales,
                  bool is_signed, int threads) {
  Conversion(plain, threads)
      .of_state(encoding, codes, scales, {Direction::kEncodeState, is_signed});
}

void decode_state(py::handle plain, Encoding encoding, py::handle codes, py::handle scales,
                  bool is_signed, int threads) {
  Conversion(plain, threads)
      .of_state(encoding, codes, scales, {Direction::kDecodeState, is_signed});
}

void encode_weights(py::handle plain, py::handle param, py::handle master, int threads) {
  Conversion(plain, threads).of_weights(param, master, Direction::kEncodeWeights);
}

void decode_weights(py::handle plain, py::handle param, py::handle master, int threads) {
  Conversion(plain, threads).of_weights(param, master, Direction::kDecodeWeights);
}

}  // namespace fo
