#include "planner/state_format.h"

namespace fo {
namespace {

// A smaller tensor's state stays float32 under a coded state_dtype.
constexpr i64 kMinQuantizedSize = 4096;

StateArray counter(py::handle key, DType dtype) { return {{-1, 0, {}, dtype, Extent::kOne}, key}; }

Buffer::CodedKeys coded_keys(const std::string& codes) {
  return {intern(codes.c_str()), intern((codes + "_scales").c_str())};
}

}  // namespace

const std::vector<NamedEncoding> kEncodings = {{"float32", Encoding::kPlain},
                                               {"bfloat16", Encoding::kBFloat16},
                                               {"int8", Encoding::kInt8},
                                               {"int4", Encoding::kInt4}};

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
    if (used >> k & 1 && !buffers[k].fixed) formats.state = precision.state;
  }
  if (param.dtype == DType::kFloat64 || (formats.has_scales() && param.size < kMinQuantizedSize)) {
    formats.state = Encoding::kPlain;
  } else if (formats.has_scales() && param.blocks == BlockOrder::kNone) {
    formats.state = Encoding::kBFloat16;
  }
  if (size_of(param.dtype) == 2 && precision.master) formats.rounding = Rounding::kWithMaster;
  if (param.dtype == DType::kBFloat16 && precision.stochastic)
    formats.rounding = Rounding::kStochastic;
  return formats;
}

Buffer::Buffer(const std::string& name, Space space, std::optional<Encoding> fixed)
    : space(space),
      fixed(space == Space::kElements ? fixed : Encoding::kPlain),
      plain(intern(name.c_str())),
      bfloat16(intern((name + "_bf16v1").c_str())),
      of_8_bits{coded_keys(name + "_q8v1"), coded_keys(name + "_q8clv1")},
      of_4_bits{coded_keys(name + "_q4v1"), coded_keys(name + "_q4clv1")} {}

const EntryKeys& EntryKeys::get() {
  static const EntryKeys keys{intern("step"),           intern("random_id_philoxv1"),
                              intern("master_low16v1"), intern("master_fp32v1"),
                              intern("average_fp32v1"), intern("average_countv1")};
  return keys;
}

Arrays arrays_of(Formats formats, const std::vector<Buffer>& buffers, u32 used, Location of_state,
                 Location of_gradient) {
  Arrays arrays = input_and_output(formats, of_gradient);
  if (formats.has_master()) arrays.push_back(master_array(formats, of_state));
  arrays.push_back(average_array(formats, of_state));
  for (std::size_t k = 0; k < buffers.size(); ++k) {
    if (!(used >> k & 1)) continue;
    const Arrays own = buffer_arrays(k, buffers[k].space, buffers[k].encoding_in(formats),
                                     formats.plain(), of_state);
    arrays.insert(arrays.end(), own.begin(), own.end());
  }
  return arrays;
}

std::vector<StateArray> state_arrays(const Buffer& buffer, Encoding encoding, BlockOrder blocks) {
  const Arrays own = buffer_arrays(0, buffer.space, encoding, DType::kFloat32, {});
  if (encoding == Encoding::kPlain) return {{own[0], buffer.plain}};
  if (encoding == Encoding::kBFloat16) return {{own[0], buffer.bfloat16}};
  const auto& [codes, scales] = buffer.keys_in(encoding, static_cast<int>(blocks));
  return {{own[0], codes, blocks, encoding}, {own[1], scales, blocks, encoding}};
}

std::vector<StateArray> state_arrays(Formats formats, Precision precision) {
  const EntryKeys& keys = EntryKeys::get();
  std::vector<StateArray> arrays{counter(keys.step, DType::kFloat32)};
  if (formats.has_master()) {
    const bool is_split = formats.output == DType::kBFloat16;
    arrays.push_back({master_array(formats, {}), is_split ? keys.low_bits : keys.master_copy});
  }
  if (formats.is_random()) arrays.push_back(counter(keys.random_id, DType::kInt32));
  if (precision.averages) arrays.push_back({average_array(formats, {}), keys.average});
  if (precision.warms_up) arrays.push_back(counter(keys.average_count, DType::kFloat32));
  return arrays;
}

}  // namespace fo
