#include "engine/muon.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "passes/catalog.h"

namespace fo {
namespace {

// The most for one wave, unless a single matrix needs more.
constexpr i64 kWorkspaceBytes = 384 << 20;

i64 bytes_for(const Matrix& matrix) { return NewtonSchulz::bytes_for(matrix.rows, matrix.columns); }

std::vector<Batch> sort_into_waves(const Worklist& work) {
  std::vector<Batch> waves;
  for (const auto& [rule, batch] : work.entries) {
    if (rule != kRuleIndex<Muon>) continue;
    std::map<std::tuple<i64, i64, bool, u32>, std::vector<Operands>> alike;
    for (const Operands& tensor : batch.tensors) {
      const auto [rows, columns, is_column_major] = work.matrices[tensor.tensor_index];
      alike[{rows, columns, is_column_major, tensor.options}].push_back(tensor);
    }
    for (const auto& [shape, tensors] : alike) {
      const i64 each = std::max<i64>(bytes_for(work.matrices[tensors[0].tensor_index]), 1);
      const i64 total = tensors.size(), most = std::clamp<i64>(kWorkspaceBytes / each, 1, 0xffff);
      const i64 parts = (total + most - 1) / most;
      for (i64 part = 0; part < parts; ++part) {
        const auto at = [&, first = tensors.begin()](i64 i) { return first + total * i / parts; };
        waves.push_back({batch.formats, {at(part), at(part + 1)}});
      }
    }
  }
  return waves;
}

}  // namespace

MuonUpdater::MuonUpdater(Worklist& work, const StepArgs& args,
                         std::unique_ptr<Multiplier> multiplier)
    : work_(work), args_(args), multiplier_(std::move(multiplier)) {
  std::vector<Batch> batches = sort_into_waves(work);
  i64 bytes = 1;
  for (const auto& [formats, tensors, compiled] : batches) {
    bytes =
        std::max<i64>(bytes, tensors.size() * bytes_for(work.matrices[tensors[0].tensor_index]));
  }
  void* workspace = work.backend->workspace(bytes);
  args_.ratios = static_cast<float*>(work.backend->workspace(work.matrices.size() * sizeof(float)));
  for (Batch& batch : batches) add_wave(std::move(batch), workspace);
}

void MuonUpdater::add_wave(Batch batch, void* workspace) {
  auto [rows, columns, is_column_major] = work_.matrices[batch.tensors[0].tensor_index];
  Options options = work_.options[batch.tensors[0].options];
  const auto option = [&](int index) { return static_cast<float>(read(options[index])); };
  options[Muon::kGain] = Number::of(Muon::gain(option(Muon::kAdjustment), rows, columns));
  const u32 options_index = work_.add_options(options);

  // The iteration commutes with transposing, so it takes each matrix as it lies in memory.
  if (is_column_major) std::swap(rows, columns);
  const NewtonSchulz::Polynomial polynomial{option(Muon::kA), option(Muon::kB), option(Muon::kC),
                                            static_cast<int>(option(Muon::kRounds))};
  Wave wave{NewtonSchulz(workspace, batch.tensors.size(), rows, columns, polynomial), batch, batch};
  for (std::size_t index = 0; index < batch.tensors.size(); ++index) {
    wave.directions.tensors[index].options = options_index;
    wave.directions.tensors[index].arrays[kOutput] = wave.iteration.input(index);
    wave.moves.tensors[index].arrays[kInput] = wave.iteration.output(index);
  }
  work_.backend->reserve({{kPassIndex<MuonDirection>, &wave.directions}});
  wave.iteration.plan(*multiplier_);
  waves_.push_back(std::move(wave));
}

void MuonUpdater::run() {
  Backend& backend = *work_.backend;
  for (const auto& [iteration, directions, moves] : waves_) {
    backend.prepare({{kRuleIndex<Muon>, &directions}}, &args_, work_.options);
    backend.reduce({{kPassIndex<MuonDirection>, &directions}}, &args_, Scope::kEachTensor);
    backend.run({{kPassIndex<MuonNormalize>, &directions}}, &args_);
    iteration.run(*multiplier_);
    backend.run({{kPassIndex<MuonMove>, &moves}}, &args_);
  }
}

}  // namespace fo
