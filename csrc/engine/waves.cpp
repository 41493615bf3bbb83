#include "engine/waves.h"

#include <map>
#include <tuple>

namespace fo {
namespace {

// The most scratch for one wave, unless a single matrix needs more.
constexpr i64 kScratchBytes = 384 << 20;

i64 bytes_for(const Matrix& matrix) { return NewtonSchulz::bytes_for(matrix.rows, matrix.columns); }

std::vector<Worklist::Entry> sort_into_waves(const Worklist& work) {
  std::vector<Worklist::Entry> waves;
  for (const auto& [program, batch] : work.entries) {
    if (!program->iteration) continue;
    std::map<std::tuple<i64, i64, bool, u32>, std::vector<Operands>> alike;
    for (const Operands& tensor : batch.tensors) {
      const auto [rows, columns, is_column_major] = work.matrices[tensor.tensor_index];
      alike[{rows, columns, is_column_major, tensor.options}].push_back(tensor);
    }
    for (const auto& [shape, tensors] : alike) {
      const i64 each = std::max<i64>(bytes_for(work.matrices[tensors[0].tensor_index]), 1);
      const i64 total = tensors.size(), most = std::clamp<i64>(kScratchBytes / each, 1, 0xffff);
      const i64 parts = (total + most - 1) / most;
      for (i64 part = 0; part < parts; ++part) {
        const auto at = [&, first = tensors.begin()](i64 i) { return first + total * i / parts; };
        waves.push_back({program, {batch.formats, {at(part), at(part + 1)}}});
      }
    }
  }
  return waves;
}

Wave make_wave(Worklist& work, const Program& program, Batch batch, void* scratch) {
  auto [rows, columns, is_column_major] = work.matrices[batch.tensors[0].tensor_index];
  Options options = work.options[batch.tensors[0].options];
  program.iteration->fit_to(options, rows, columns);
  const u32 options_index = work.add_options(options);
  for (Operands& tensor : batch.tensors) tensor.options = options_index;

  // The iteration commutes with transposing, so it takes each matrix as it lies in memory.
  if (is_column_major) std::swap(rows, columns);
  const NewtonSchulz iteration(scratch, batch.tensors.size(), rows, columns,
                               program.iteration->polynomial(options));
  Wave wave{&program, iteration, batch, batch, batch};
  for (std::size_t index = 0; index < batch.tensors.size(); ++index) {
    wave.to_scratch.tensors[index].arrays[kOutput] = iteration.input(index);
    wave.from_scratch.tensors[index].arrays[kInput] = iteration.output(index);
  }
  return wave;
}

}  // namespace

std::vector<Wave> make_waves(Worklist& work) {
  std::vector<Worklist::Entry> sorted = sort_into_waves(work);
  if (sorted.empty()) return {};
  i64 bytes = 1;
  for (const auto& [program, batch] : sorted) {
    const Matrix& matrix = work.matrices[batch.tensors[0].tensor_index];
    bytes = std::max<i64>(bytes, batch.tensors.size() * bytes_for(matrix));
  }
  void* scratch = work.backend->workspace(bytes);
  std::vector<Wave> waves;
  for (auto& [program, batch] : sorted) {
    waves.push_back(make_wave(work, *program, std::move(batch), scratch));
  }
  return waves;
}

}  // namespace fo
