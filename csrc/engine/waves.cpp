#include "engine/waves.h"

#include <cmath>
#include <map>
#include <stdexcept>
#include <tuple>

namespace fo {
namespace {

// The most workspace for one wave, unless a single matrix needs more.
constexpr i64 kWaveBytes = 384 << 20;

// What the matrices of a wave have in common: rows, columns, whether they are column-major, rounds.
using Kind = std::tuple<i64, i64, bool, const std::vector<Round>&>;

// The matrices of one kind, before they are dealt into waves.
struct Alike {
  NewtonSchulz iteration;
  std::vector<Operands> matrices = {};
  std::optional<u32> given = {};  // the index of the options that were fitted last
  u32 fitted = 0;
};

Operands section_of(Worklist& work, const Operands& whole, const Batch& batch, const Matrix& matrix,
                    const std::map<u32, IndexMap>& maps) {
  Operands section = whole;
  section.size = matrix.rows * matrix.columns;
  section.tensor_index = section.whole_index = work.records();
  work.section_origins.push_back(work.origins[whole.tensor_index]);
  for (const Array& array : batch.arrays) {
    section.arrays[array.position] = array.in(whole, matrix.begin);
  }
  const auto map = maps.find(whole.tensor_index);
  if (batch.formats.is_random() && (matrix.begin > 0 || map != maps.end())) {
    work.shards.push_back({map == maps.end() ? IndexMap{} : map->second, section.tensor_index,
                           static_cast<u64>(matrix.begin)});
  }
  return section;
}

// How many matrices each wave takes. A wave that is not full may fill the GPU more evenly.
std::vector<i64> wave_sizes(i64 matrices, i64 side, i64 bytes_each, const Multiplier& multiplier) {
  const i64 most = std::clamp<i64>(kWaveBytes / bytes_each, 1, 0xffff);
  if (matrices <= most) return {matrices};
  // The last two terms favour few waves, and even ones.
  const auto cost_of = [&](i64 size) {
    return multiplier.cost_of_symmetric(size, side) + 0.02 * most + 0.002 * size * size / most;
  };
  // For each number of matrices, the least cost and the size of the wave to begin with.
  std::vector<std::pair<double, i64>> best(matrices + 1, {INFINITY, 0});
  for (i64 count = 1; count <= most; ++count) best[count] = {cost_of(count), count};
  for (i64 count = most + 1; count <= matrices; ++count) {
    for (i64 size = std::max<i64>(most - 15, 1); size <= most; ++size) {
      best[count] = std::min(best[count], {best[size].first + best[count - size].first, size});
    }
  }
  std::vector<i64> sizes;
  for (i64 left = matrices; left > 0; left -= sizes.back()) sizes.push_back(best[left].second);
  return sizes;
}

Wave empty_wave(const Worklist::Entry& entry, std::optional<NewtonSchulz> iteration, int number) {
  Wave wave{entry.program, {entry.batch.formats, {}, entry.batch.arrays}, iteration, number};
  if (iteration) wave.batch.formats.iterated = iteration->dtype();
  for (const Array& array : direction_arrays(wave.batch.formats))
    wave.batch.arrays.push_back(array);
  return wave;
}

void add_waves(std::vector<Wave>& waves, Worklist& work, Worklist::Entry& entry,
               const Multiplier& multiplier) {
  std::map<u32, IndexMap> maps;
  for (const ShardPlace& shard : work.shards) maps[shard.tensor_index] = shard.map;
  std::map<Kind, Alike> kinds;
  std::map<int, Wave> delegated;
  Batch sections{entry.batch.formats, {}};
  for (Operands& tensor : entry.batch.tensors) {
    if (const auto found = work.delegations.find(tensor.tensor_index);
        found != work.delegations.end()) {
      const auto [number, direction] = found->second;
      if (!delegated.count(number)) delegated.emplace(number, empty_wave(entry, {}, number));
      void** arrays = delegated.at(number).batch.tensors.emplace_back(tensor).arrays;
      arrays[kDirection] = arrays[kOrthogonalDirection] = direction;
      continue;
    }
    const Matrices& matrices = work.matrices[tensor.tensor_index];
    if (!matrices.can_be_taken_apart()) throw std::logic_error("a tensor had to be delegated");
    matrices.for_each([&](const Matrix& matrix) {
      const auto [begin, rows, columns, is_column_major] = matrix;
      const Kind kind{rows, columns, is_column_major, matrices.rounds()};
      if (!kinds.count(kind)) {
        // The iteration commutes with transposing, so it takes each matrix as it lies in memory.
        kinds.emplace(kind,
                      Alike{{is_column_major ? columns : rows, is_column_major ? rows : columns,
                             matrices.rounds(), multiplier}});
      }
      Alike& alike = kinds.at(kind);
      if (tensor.options != alike.given) {
        Options options = work.options[*(alike.given = tensor.options)];
        entry.program->fit_to(options, rows, columns, alike.iteration);
        alike.fitted = work.add_options(options);
      }
      Operands& own =
          rows * columns == tensor.size
              ? tensor
              : sections.tensors.emplace_back(section_of(work, tensor, entry.batch, matrix, maps));
      own.options = alike.fitted;
      alike.matrices.push_back(own);
    });
  }
  if (!sections.tensors.empty()) work.sections.push_back({entry.program, std::move(sections)});

  for (const auto& [kind, alike] : kinds) {
    auto next = alike.matrices.begin();
    const i64 side = std::min(std::get<0>(kind), std::get<1>(kind));
    for (const i64 size :
         wave_sizes(alike.matrices.size(), side, alike.iteration.bytes_each(), multiplier)) {
      waves.emplace_back(empty_wave(entry, alike.iteration, -1))
          .batch.tensors.assign(next, next + size);
      next += size;
    }
  }
  for (auto& [number, wave] : delegated) waves.push_back(std::move(wave));
}

void place(std::vector<Wave>& waves, Backend& backend, Multiplier& multiplier, int workspaces) {
  std::vector<i64> bytes(workspaces);
  int placed = 0;
  for (const Wave& wave : waves) {
    if (!wave.iteration) continue;
    i64& most = bytes[placed++ % workspaces];
    most = std::max<i64>(most, wave.batch.tensors.size() * wave.iteration->bytes_each());
  }
  std::vector<void*> memory;
  for (const i64 size : bytes) memory.push_back(size > 0 ? backend.workspace(size) : nullptr);
  placed = 0;
  for (auto& [program, batch, iteration, number] : waves) {
    if (!iteration) continue;
    iteration->place(memory[placed++ % workspaces], batch.tensors.size(), multiplier);
    for (std::size_t index = 0; index < batch.tensors.size(); ++index) {
      void** arrays = batch.tensors[index].arrays;
      arrays[kDirection] = arrays[kUnitDirection] = iteration->input(index);
      arrays[kOrthogonalDirection] = iteration->output(index);
    }
  }
}

}  // namespace

std::vector<Wave> make_waves(Worklist& work, Multiplier& multiplier, bool overlap) {
  std::vector<Wave> waves;
  for (Worklist::Entry& entry : work.entries) {
    if (entry.program->fit_to) add_waves(waves, work, entry, multiplier);
  }
  place(waves, *work.backend, multiplier, overlap ? 2 : 1);
  return waves;
}

}  // namespace fo
