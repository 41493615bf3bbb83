// The tensors of one call that share a device, a route and the place of their gradients, sorted by
// the kernels that serve them.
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
  int turn;
  void* scratch;  // bfloat16, laid out as the tensor is
};

struct Worklist {
  struct Entry {
    const Program* program;  // null outside a step
    Batch batch;
  };

  Device device;
  Route route;
  bool has_host_gradients = false;  // then all its gradients are on the host, beside the state
  std::unique_ptr<Backend> backend;
  std::vector<Entry> entries;
  std::vector<Options> options;
  std::vector<ShardPlace> shards;
  // Of the tensors whose programs have side spaces. A deque, since their Operands point into it.
  std::deque<Frame> frames;
  i64 side_sums = 0, kept_bytes = 0;  // what Sides must hold for them
  // These three are indexed by Operands::tensor_index.
  std::vector<u32> origins;        // each tensor's position in the caller's order
  std::vector<Matrices> matrices;  // as far as the last tensor whose program has an iteration
  std::unordered_map<u32, Delegation> delegations;

  Worklist(Device device, Route route, std::unique_ptr<Backend> backend)
      : device(device), route(route), backend(std::move(backend)) {}

  // Returns an index for Operands::options. Equal sets that follow each other share one.
  u32 add_options(const Options& set) {
    bool repeats = !options.empty();
    for (int i = 0; repeats && i < kMaxOptions; ++i) repeats = options.back()[i] == set[i];
    if (options.size() == 8) options.reserve(origins.capacity());  // likely one for each tensor
    if (!repeats) options.push_back(set);
    return static_cast<u32>(options.size() - 1);
  }

  // Returns the copy, which has its tensor_index. The reference lasts until the next is added.
  Operands& add(const Program* program, Formats formats, u32 origin, const Operands& given = {}) {
    Operands& tensor = batch_for(program, formats).tensors.emplace_back(given);
    tensor.tensor_index = static_cast<u32>(origins.size());
    origins.push_back(origin);
    return tensor;
  }

  // Gives the tensor that was added last its frame, and room for its program's slots.
  void add_frame(const Program& program, Formats formats, Frame frame, Operands& tensor) {
    frame.tensor_index = tensor.tensor_index;
    for (int space = 0; space < kSideSpaces; ++space) {
      const i64 pitch = frame.pitch(static_cast<Space>(space));
      frame.sums_at[space] = side_sums;
      frame.kept_at[space] = kept_bytes;
      side_sums += program.sums[space] * pitch;
      kept_bytes += program.kept[space] * pitch * size_of(formats.plain());
    }
    tensor.frame = &frames.emplace_back(frame);
  }

  // Returns the tensor_index of a section of a tensor. All the whole ones must have been added.
  u32 add_section() { return static_cast<u32>(origins.size()) + sections_++; }

  std::size_t tensors_and_sections() const { return origins.size() + sections_; }

 private:
  u32 sections_ = 0;

  Batch& batch_for(const Program* program, Formats formats) {
    for (Entry& entry : entries) {
      if (entry.program == program && entry.batch.formats == formats) return entry.batch;
    }
    entries.push_back({program, {formats, {}}});
    if (entries.size() == 1) entries.back().batch.tensors.reserve(origins.capacity());
    return entries.back().batch;
  }
};

}  // namespace fo
