#include "engine/noise.h"

#include "passes/catalog.h"

namespace fo {
namespace {

// Small enough to be read back from a GPU's cache. What a seed gives depends on it.
constexpr i64 kChunkBytes = 16 << 20;
constexpr i64 kGranuleBytes = kGranule * sizeof(float);

i64 bytes_in(const Chunk& chunk) {
  return chunk.back().offset + granules_in(chunk.back().size) * kGranuleBytes;
}

}  // namespace

NoiseAdder::NoiseAdder(Worklist& work, Number deviation, NormalSource source)
    : backend_(*work.backend), deviation_(deviation), source_(std::move(source)) {
  std::vector<TransferSize> cargo;
  for (const auto& [program, batch] : work.entries) {
    for (const Operands& tensor : batch.tensors) {
      tensors_.push_back({batch.formats, tensor.arrays[kOutput]});
      cargo.push_back({tensor.size, kGranuleBytes});
    }
  }
  chunks_ = plan_chunks(cargo, kChunkBytes);
  noise_ = static_cast<u8*>(backend_.workspace(chunks_.empty() ? 1 : bytes_in(chunks_.front())));
}

void NoiseAdder::run() {
  const AddNoise::Args args{deviation_};
  for (const Chunk& chunk : chunks_) {
    std::vector<Batch> batches;
    for (const Piece& piece : chunk) {
      const auto [formats, values] = tensors_[piece.tensor];
      if (batches.empty() || !(batches.back().formats == formats)) batches.push_back({formats, {}});
      void* part = static_cast<u8*>(values) + size_of(formats.output) * piece.begin;
      batches.back().tensors.push_back({piece.size, 0, 0, {noise_ + piece.offset, part}});
    }
    Jobs jobs;
    for (const Batch& batch : batches) {
      jobs.push_back({backend_.pass_kernel(kPassIndex<AddNoise>, batch.formats), &batch});
    }
    source_(reinterpret_cast<float*>(noise_), bytes_in(chunk) / sizeof(float));
    backend_.run(jobs, &args);
  }
}

}  // namespace fo
