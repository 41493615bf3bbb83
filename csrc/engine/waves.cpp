#include "engine/waves.h"

#include <cmath>
#include <map>
#include <stdexcept>
#include <tuple>

#include "engine/frames.h"
#include "rules/iteration.h"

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
};

// Makes each matrix of an entry's tensors act as a tensor.
class Sections {
 public:
  Sections(Worklist& work, const Worklist::Entry& entry)
      : work_(work), entry_(entry), made_{entry.batch.formats, {}} {
    for (const ShardPlace& shard : work.shards) maps_[shard.tensor_index] = shard.map;
  }

  // The tensor itself if the matrix is all of it. `scale` is that of the iteration.
  Operands of(Operands& whole, const Arrays& arrays, const Matrix& matrix, float scale,
              bool is_only) {
    const u32 options = fitted(whole.options, matrix, scale);
    Operands& own = is_only ? whole : made_.tensors.emplace_back(cut(whole, arrays, matrix));
    own.options = options;
    if (entry_.program->needs_frames) {
      own.frame =
          &work_.frames.emplace_back(frame_of(matrix.rows, matrix.columns, matrix.is_column_major));
      own.frame->whole_lengths[1] = matrix.whole_rows;
      own.frame->whole_lengths[2] = matrix.whole_columns;
    }
    return own;
  }

  void hand_over() {
    if (!made_.tensors.empty()) work_.sections.push_back({entry_.program, std::move(made_)});
  }

 private:
  u32 fitted(u32 given, const Matrix& matrix, float scale) {
    const auto [found, is_new] =
        fitted_.try_emplace({given, matrix.whole_rows, matrix.whole_columns, scale});
    if (!is_new) return found->second;
    Options options = work_.options[given];
    options[Iteration::kGain] = Number::of(Iteration::gain(
        read(options[Iteration::kAdjustment]), matrix.whole_rows, matrix.whole_columns));
    options[Iteration::kScale] = Number::of(scale);
    return found->second = work_.add_options(options);
  }

  Operands cut(const Operands& whole, const Arrays& arrays, const Matrix& matrix) {
    Operands section = whole;
    section.size = matrix.rows * matrix.columns;
    section.tensor_index = section.whole_index = work_.records();
    work_.section_origins.push_back(work_.origins[whole.tensor_index]);
    for (const Array& array : arrays) {
      const i64 items = array.space == Space::kRows      ? matrix.first_row
                        : array.space == Space::kColumns ? matrix.index * matrix.columns
                                                         : 0;
      section.arrays[array.position] =
          static_cast<u8*>(array.in(whole, matrix.begin)) + items * size_of(array.dtype);
    }
    const auto map = maps_.find(whole.tensor_index);
    if (made_.formats.is_random() && (matrix.begin > 0 || map != maps_.end())) {
      work_.shards.push_back({map == maps_.end() ? IndexMap{} : map->second, section.tensor_index,
                              static_cast<u64>(matrix.begin)});
    }
    return section;
  }

  Worklist& work_;
  const Worklist::Entry& entry_;
  Batch made_;
  std::map<u32, IndexMap> maps_;
  std::map<std::tuple<u32, i64, i64, float>, u32> fitted_;
};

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
  std::map<Kind, Alike> kinds;
  std::map<int, Wave> delegated;
  Sections sections(work, entry);
  for (Operands& tensor : entry.batch.tensors) {
    const Matrices& matrices = work.matrices[tensor.tensor_index];
    Wave* wave = nullptr;
    if (const auto found = work.delegations.find(tensor.tensor_index);
        found != work.delegations.end()) {
      const auto [number, direction] = found->second;
      if (!delegated.count(number)) delegated.emplace(number, empty_wave(entry, {}, number));
      wave = &delegated.at(number);
      tensor.arrays[kDirection] = tensor.arrays[kOrthogonalDirection] = direction;
    }
    if (wave && !entry.program->looks_at_matrices()) {
      wave->batch.tensors.push_back(tensor);
      continue;
    }
    if (!matrices.can_be_taken_apart()) throw std::logic_error("a tensor had to be delegated");
    matrices.for_each([&](const Matrix& matrix) {
      if (wave) {
        Batch& batch = wave->batch;
        batch.tensors.push_back(sections.of(tensor, batch.arrays, matrix, 1, matrices.is_one()));
        return;
      }
      const i64 rows = matrix.rows, columns = matrix.columns;
      const Kind kind{rows, columns, matrix.is_column_major, matrices.rounds()};
      auto found = kinds.find(kind);
      if (found == kinds.end()) {
        // The iteration commutes with transposing, so it takes each matrix as it lies in memory.
        const NewtonSchulz iteration(matrix.is_column_major ? columns : rows,
                                     matrix.is_column_major ? rows : columns, matrices.rounds(),
                                     multiplier);
        found = kinds.emplace(kind, Alike{iteration}).first;
      }
      Alike& alike = found->second;
      alike.matrices.push_back(sections.of(tensor, entry.batch.arrays, matrix,
                                           alike.iteration.scale(), matrices.is_one()));
    });
  }
  sections.hand_over();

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
    if (entry.program->iterates) add_waves(waves, work, entry, multiplier);
  }
  place(waves, *work.backend, multiplier, overlap ? 2 : 1);
  return waves;
}

}  // namespace fo
