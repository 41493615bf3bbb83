// The tensors of one call that share a device and a route, sorted by the kernels that serve them.
#pragma once

#include <memory>
#include <vector>

#include "backend/transfer_queue.h"
#include "engine/program.h"

namespace fo {

struct Matrix {
  i64 rows, columns;
  bool is_column_major;
};

struct Worklist {
  struct Entry {
    const Program* program;  // null outside a step
    Batch batch;
  };

  Device device;
  Route route;
  std::unique_ptr<Backend> backend;
  std::vector<Entry> entries;
  std::vector<Options> options;
  // These two are indexed by Operands::tensor_index.
  std::vector<u32> origins;      // each tensor's position in the caller's order
  std::vector<Matrix> matrices;  // as far as the last tensor whose program has an iteration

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

  // Returns a record that has only its tensor_index. Fill it in before the next is added.
  Operands& add(const Program* program, Formats formats, u32 origin) {
    Operands& tensor = batch_for(program, formats).tensors.emplace_back();
    tensor.tensor_index = static_cast<u32>(origins.size());
    origins.push_back(origin);
    return tensor;
  }

 private:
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
