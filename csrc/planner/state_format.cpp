#include "planner/state_format.h"

namespace fo {
namespace {

// A smaller tensor's state stays float32 under state_dtype=int8.
constexpr i64 kMinQuantizedSize = 4096;

using Extent = StateArray::Extent;

}  // namespace

const std::vector<NamedEncoding> kEncodings = {
    {"float32", DType::kFloat32}, {"bfloat16", DType::kBFloat16}, {"int8", DType::kUInt8}};

std::optional<Refusal> refusal_of(const Geometry& param, Precision precision) {
  if (precision.stochastic && !precision.master && param.dtype == DType::kFloat16) {
    return Refusal{PyExc_ValueError,
                   "is float16, but stochastic_rounding is for bfloat16: use master_weights=True"};
  }
  return std::nullopt;
}

Formats formats_for(const Geometry& param, DType grad, Precision precision,
                    const std::vector<Buffer>& buffers, u32 used) {
  Formats formats{grad, param.dtype};
  for (std::size_t k = 0; k < buffers.size(); ++k) {
    formats.exact_states |= buffers[k].is_exact << k;
    formats.side_states |= (buffers[k].space != Space::kElements) << k;
    if (used >> k & 1 && !buffers[k].is_exact) formats.state = precision.state;
  }
  if (param.dtype == DType::kFloat64) {
    formats.state = DType::kFloat64;
  } else if (formats.has_scales() && param.size < kMinQuantizedSize) {
    formats.state = DType::kFloat32;
  } else if (formats.has_scales() && param.blocks == BlockOrder::kNone) {
    formats.state = DType::kBFloat16;
  }
  if (size_of(param.dtype) == 2 && precision.master) formats.rounding = Rounding::kWithMaster;
  if (param.dtype == DType::kBFloat16 && precision.stochastic)
    formats.rounding = Rounding::kStochastic;
  return formats;
}

Buffer::Buffer(const std::string& name, Space space, bool is_exact)
    : space(space),
      is_exact(is_exact || space != Space::kElements),
      plain(intern(name.c_str())),
      bfloat16(intern((name + "_bf16v1").c_str())),
      codes{intern((name + "_q8v1").c_str()), intern((name + "_q8clv1").c_str())},
      scales{intern((name + "_q8v1_scales").c_str()), intern((name + "_q8clv1_scales").c_str())} {}

const EntryKeys& EntryKeys::get() {
  static const EntryKeys keys{intern("step"), intern("random_id_philoxv1"),
                              intern("master_low16v1"), intern("master_fp32v1"),
                              intern("average_fp32v1")};
  return keys;
}

std::vector<StateArray> arrays_of(const Buffer& buffer, DType state, BlockOrder blocks) {
  if (buffer.space != Space::kElements) {
    return {{buffer.plain, Extent::kSide, nullptr, BlockOrder::kNone, buffer.space}};
  }
  if (buffer.is_exact) state = DType::kFloat32;
  if (state == DType::kBFloat16) return {{buffer.bfloat16, Extent::kEachElement, "bfloat16"}};
  if (state != DType::kUInt8) return {{buffer.plain, Extent::kEachElement, nullptr}};
  return {{buffer.codes[static_cast<int>(blocks)], Extent::kEachElement, "uint8", blocks},
          {buffer.scales[static_cast<int>(blocks)], Extent::kEachBlock, "int16"}};
}

std::vector<StateArray> arrays_of(Formats formats, bool averages) {
  const EntryKeys& keys = EntryKeys::get();
  std::vector<StateArray> arrays{{keys.step, Extent::kOne, "float32"}};
  if (formats.has_master() && formats.master() == DType::kInt16) {
    arrays.push_back({keys.low_bits, Extent::kEachElement, "int16"});
  } else if (formats.has_master()) {
    arrays.push_back({keys.master_copy, Extent::kEachElement, "float32"});
  }
  if (formats.is_random()) arrays.push_back({keys.random_id, Extent::kOne, "int32"});
  if (averages) arrays.push_back({keys.average, Extent::kEachElement, nullptr});
  return arrays;
}

}  // namespace fo
