// The tensors of one call, sorted by device and route, and then by the kernel that serves them.
#pragma once

#include <memory>
#include <vector>

#include "backend/backend.h"
#include "backend/transfer_queue.h"
#include "core/device.h"
#include "passes/prepare.h"

namespace fo {

inline constexpr int kNoRule = -1;

struct Matrix {
  i64 rows, columns;
  bool is_column_major;
};

struct Worklist {
  struct Entry {
    int rule;
    Batch batch;
  };

  Device device;
  Route route;
  std::unique_ptr<Backend> backend;
  std::vector<Entry> entries;
  std::vector<Options> options;
  std::vector<u32> origins;      // for each tensor, the tensor's position in the caller's order
  std::vector<Matrix> matrices;  // for each tensor up to Muon's last
  u32 scalars_bytes = kScalarsBytes;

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

  // A record that is blank but for its slot, to be filled in before the next is added.
  Operands& add(int rule, Formats formats, u32 origin) {
    Operands& tensor = batch_for(rule, formats).tensors.emplace_back();
    tensor.tensor_index = static_cast<u32>(origins.size());
    origins.push_back(origin);
    return tensor;
  }

 private:
  Batch& batch_for(int rule, Formats formats) {
    for (Entry& entry : entries) {
      if (entry.rule == rule && entry.batch.formats == formats) return entry.batch;
    }
    entries.push_back({rule, {formats, {}}});
    if (entries.size() == 1) entries.back().batch.tensors.reserve(origins.capacity());
    return entries.back().batch;
  }
};

}  // namespace fo
