// The tensors of one call that share a device, a route, the place of their gradients and any block,
// sorted by the kernels that serve them.
#pragma once

#include <deque>
#include <memory>
#include <unordered_map>
#include <vector>

#include "backend/transfer_queue.h"
#include "engine/program.h"

namespace fo {

// A tensor whose iteration is left to the caller, because its matrices are on several ranks or
// cannot be taken apart. See Wave.
struct Delegation {
  int wave;
  void* direction;  // bfloat16, laid out as the tensor is
};

struct Worklist {
  struct Entry {
    const Program* program;  // null outside a step
    Batch batch;
  };

  Device device;
  Route route;
  bool has_host_gradients = false;  // then all its gradients are on the host, beside the state
  // Of weights on the host: the place of their block in a forward pass.
  std::optional<int> block;
  std::unique_ptr<Backend> backend;
  std::vector<Entry> entries;
  std::vector<Entry> sections;  // the matrices of tensors that have several: see engine/waves.h
  std::vector<Options> options;
  std::vector<ShardPlace> shards;
  // Of the tensors whose programs need them. A deque, since their Operands point into it.
  std::deque<Frame> frames;
  i64 sums = 0, kept_bytes = 0;  // what Sides must hold; place_slots() sets them
  // These three are indexed by Operands::tensor_index.
  std::vector<u32> origins;        // each whole tensor's position in the caller's order
  std::vector<Matrices> matrices;  // as far as the last tensor whose program has an iteration
  std::unordered_map<u32, Delegation> delegations;
  std::vector<u32> section_origins;  // a section's tensor_index follows those of all whole tensors

  Worklist(Device device, Route route, std::unique_ptr<Backend> backend)
      : device(device), route(route), backend(std::move(backend)) {}

  bool is_for(Device other, Route way, bool on_host, std::optional<int> of_block) const {
    return device == other && route == way && has_host_gradients == on_host && block == of_block;
  }

  // Returns an index for Operands::options. Equal sets that follow each other share one.
  u32 add_options(const Options& set) {
    bool repeats = !options.empty();
    for (int i = 0; repeats && i < kMaxOptions; ++i) repeats = options.back()[i] == set[i];
    if (options.size() == 8) options.reserve(origins.capacity());  // likely one for each tensor
    if (!repeats) options.push_back(set);
    return static_cast<u32>(options.size() - 1);
  }

  // Returns the copy, which has its tensor_index. The reference lasts until the next is added.
  // Without `arrays`, the tensor has only an input and an output.
  FO_INLINE Operands& add(const Program* program, Formats formats, u32 origin,
                          const Operands& given = {}, const Arrays* arrays = nullptr) {
    Operands& tensor = batch_for(program, formats, arrays).tensors.emplace_back(given);
    tensor.tensor_index = tensor.whole_index = static_cast<u32>(origins.size());
    origins.push_back(origin);
    return tensor;
  }

  // The whole tensors and the sections.
  u32 records() const { return static_cast<u32>(origins.size() + section_origins.size()); }

  // The position of the whole tensor that a record is for.
  u32 origin_of(u32 record) const {
    return record < origins.size() ? origins[record] : section_origins[record - origins.size()];
  }

  // Gives each slot its place in Sides, once all tensors and sections have been added.
  void place_slots(int tensor_slots) {
    sums = i64{tensor_slots} * records();
    for (const auto* list : {&entries, &sections}) {
      for (const Entry& entry : *list) {
        if (entry.program->needs_frames) place_slots_of(entry);
      }
    }
  }

  // The first and the count of a tensor's part of a slot of Sides::sums.
  std::pair<i64, i64> range_of(Slot sum, const Operands& tensor) const {
    if (sum.space == Space::kTensor) return {i64{sum.index} * records() + tensor.whole_index, 1};
    return {tensor.frame->first_sum(sum.space, sum.index), tensor.frame->count(sum.space)};
  }

 private:
  void place_slots_of(const Entry& entry) {
    for (const Operands& tensor : entry.batch.tensors) {
      if (!tensor.frame) continue;  // its sections have the frames
      Frame& frame = *tensor.frame;
      frame.sums_at[0] = frame.tensor_index = tensor.tensor_index;
      frame.tensors = records();
      for (int space = 1; space < kSideSpaces; ++space) {
        const i64 pitch = frame.pitch(static_cast<Space>(space));
        frame.sums_at[space] = sums;
        frame.kept_at[space] = kept_bytes;
        sums += entry.program->sums[space] * pitch;
        kept_bytes += entry.program->kept[space] * pitch * size_of(entry.batch.formats.plain());
      }
    }
  }

  FO_INLINE Batch& batch_for(const Program* program, Formats formats, const Arrays* arrays) {
    for (Entry& entry : entries) {
      if (entry.program == program && entry.batch.formats == formats) return entry.batch;
    }
    return add_batch(program, formats, arrays);
  }

  Batch& add_batch(const Program* program, Formats formats, const Arrays* arrays) {
    entries.push_back({program, {formats, {}, arrays ? *arrays : input_and_output(formats)}});
    if (entries.size() == 1) entries.back().batch.tensors.reserve(origins.capacity());
    return entries.back().batch;
  }
};

}  // namespace fo
