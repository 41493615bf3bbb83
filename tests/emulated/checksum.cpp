// Takes clipped steps of every rule in every format, and prints the instruction set and a checksum.
#include <cstdio>

#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "engine/executor.h"
#include "engine/list_passes.h"
#include "engine/programs.h"

namespace fo {
namespace {

constexpr i64 kSize = 70001;

u64 g_random = 1, g_checksum = 0;

// Magnitudes from 1 to 2: qemu, unlike a CPU, flushes float16's subnormals along with float32's.
void fill(std::vector<u8>& array, DType dtype) {
  for (i64 i = 0; i < kSize; ++i) {
    g_random = g_random * 6364136223846793005 + 1442695040888963407;
    const float value =
        bit_cast<float>((static_cast<u32>(g_random >> 32) & 0x807fffff) | 0x3f800000);
    if (dtype == DType::kFloat64) {
      reinterpret_cast<double*>(array.data())[i] = value;
    } else if (dtype == DType::kFloat32) {
      reinterpret_cast<float*>(array.data())[i] = value;
    } else {
      reinterpret_cast<u16*>(array.data())[i] = to_halves(dtype, value);
    }
  }
}

void train(const Program& rule, Formats formats) {
  std::vector<u8> arrays[kMaxArrays];
  float step = 0;
  u32 id = 7;
  Operands tensor{kSize, 0, 0, {}, &step, &id};
  for (int k = 0; k < kMaxArrays; ++k) {
    if (k == kAverage && formats.state == Encoding::kBFloat16) continue;  // some have no average
    arrays[k].resize(kSize * sizeof(double));
    tensor.arrays[k] = arrays[k].data();
  }
  fill(arrays[kOutput], formats.output);

  // Values that are sound as the first options of any rule.
  Options options{};
  options[kLr] = Number::of(0.01);
  options[kEmaDecay] = Number::of(0.9);
  int index = kFirstOwnOption;
  for (const double value : {0.9, 0.5, 0.001, 0.1, 1.0, 1.0}) options[index++] = Number::of(value);

  for (int round = 0; round < 3; ++round) {
    fill(arrays[kInput], formats.input);
    Worklist work({}, Route::kResident, cpu::make_backend(2));
    work.add_options(options);
    work.add(&rule, formats, 0, tensor);
    double norm;
    take_norm(work, {2, &norm, true}, Scope::kAllTensors);
    const GradientScaling scaling{Number::of(norm), Number::of(1), Number::of(0), 100, true,
                                  nullptr,          nullptr};
    Executor executor(work, std::make_unique<OneWindow>(*work.backend), nullptr, {});
    executor.prepare(scaling);
    executor.update({});
  }
  for (const std::vector<u8>& array : arrays) {
    for (const u8 byte : array) g_checksum = (g_checksum ^ byte) * 0x100000001b3;
  }
}

void train_in_every_format(const Program& rule) {
  train(rule, {DType::kFloat64, DType::kFloat64});
  for (const Encoding state :
       {Encoding::kPlain, Encoding::kBFloat16, Encoding::kInt8, Encoding::kInt4}) {
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
      train(rule, {dtype, dtype, state});
      if (dtype != DType::kFloat32) train(rule, {dtype, dtype, state, Rounding::kWithMaster});
      if (dtype == DType::kBFloat16) train(rule, {dtype, dtype, state, Rounding::kStochastic});
    }
  }
}

// Leaves out the programs that need to know a shape.
template <class... Stages>
void train_each(List<Stages...>) {
  for (const Program& rule : {program_of(Stages{})...}) {
    if (!rule.needs_frames && !rule.iterates) train_in_every_format(rule);
  }
}

}  // namespace
}  // namespace fo

int main() {
  fo::train_each(fo::BuiltIn{});
  std::printf("%s %016llx\n", fo::cpu::active_isa().name.c_str(), fo::g_checksum);
}
