// The one place that decides which arrays a parameter's state has, and under which keys.
// docs/formats.md specifies the formats. Python allocates what state_arrays() lists.
#pragma once

#include <limits>
#include <optional>
#include <vector>

#include "backend/arrays.h"
#include "torch/tensors.h"

namespace fo {

// The encodings of a buffer, by what `state_dtype` calls them. The plain one comes first.
struct NamedEncoding {
  const char* name;
  Encoding encoding;
};
extern const std::vector<NamedEncoding> kEncodings;

// What a group asks for. With both `master` and `stochastic`, bfloat16 weights are rounded at
// random, and float16 weights have a master.
struct Precision {
  bool master = false;
  bool stochastic = false;
  Encoding state = Encoding::kPlain;
  bool averages = false;
  bool warms_up = false;  // whether the average counts its updates

  bool may_be_random() const { return stochastic || state != Encoding::kPlain; }
};

// The order in which a parameter's elements fall into the blocks of coded state: that of its
// memory. Only these two have a key, by which a checkpoint can be read into a parameter of another
// layout.
enum class BlockOrder { kRowMajor, kChannelsLast, kNone };
inline constexpr int kBlockOrders = 2;

// Of a plain, dense tensor.
inline BlockOrder block_order_of(const View& view) {
  if (is_row_major(view)) return BlockOrder::kRowMajor;
  return is_channels_last(view) ? BlockOrder::kChannelsLast : BlockOrder::kNone;
}

// The size of a parameter of FSDP1, whose ranks must agree on a format but see only their own
// parts.
inline constexpr i64 kUnknownSize = std::numeric_limits<i64>::max();

// All that a format depends on, of a whole parameter and not of one rank's shard.
struct Geometry {
  DType dtype;  // kFloat64 stands for complex dtypes too
  i64 size;
  BlockOrder blocks;  // kNone also if a block could lie on two ranks
};

// Why a parameter cannot have that precision: the Python exception, and the end of its message.
struct Refusal {
  PyObject* type;
  const char* reason;
};

std::optional<Refusal> refusal_of(const Geometry& param, Precision precision);

// One of a rule's buffers, with its keys in each encoding.
struct Buffer {
  Space space;
  std::optional<Encoding> fixed;  // whatever its group asks for; never coded
  py::handle plain, bfloat16;
  struct CodedKeys {
    py::handle codes, scales;
  } of_8_bits[kBlockOrders], of_4_bits[kBlockOrders];

  explicit Buffer(const std::string& name, Space space = Space::kElements,
                  std::optional<Encoding> fixed = {});

  const CodedKeys& keys_in(Encoding coded, int order) const {
    return (coded == Encoding::kInt8 ? of_8_bits : of_4_bits)[order];
  }

  // A float64 parameter has only the plain one.
  Encoding encoding_in(Formats formats) const {
    return fixed && !formats.is_double() ? *fixed : formats.state;
  }
};

// `used` has a bit for each of the buffers that the parameter has.
Formats formats_for(const Geometry& param, DType grad, Precision precision,
                    const std::vector<Buffer>& buffers, u32 used);

// The keys that do not depend on the rule.
struct EntryKeys {
  py::handle step, random_id, low_bits, master_copy, average, average_count;

  static const EntryKeys& get();
};

// All the arrays of a parameter in a step. Its average is listed even if it has none.
Arrays arrays_of(Formats formats, const std::vector<Buffer>& buffers, u32 used, Location of_state,
                 Location of_gradient);

// An array with its key in `optimizer.state[param]`.
struct StateArray : Array {
  py::handle key;
  BlockOrder blocks = BlockOrder::kNone;  // if it has codes or scales
  Encoding encoding = Encoding::kPlain;   // the same
};

// The arrays of one buffer: its values, and then any scales.
std::vector<StateArray> state_arrays(const Buffer& buffer, Encoding encoding, BlockOrder blocks);

// The arrays besides the buffers: the step count, and any master, random id, average and
// count of that average.
std::vector<StateArray> state_arrays(Formats formats, Precision precision);

}  // namespace fo
