#include "engine/pipeline.h"

#include <cstring>
#include <deque>

#include "engine/frames.h"

namespace fo {
namespace {

constexpr std::size_t kSumsBytes = kMaxSums * sizeof(double);

bool is_used(const Task& task, const Operands& tensor, int array) {
  return tensor.arrays[array] &&
         task.stage->role_of(array) & (task.stage->reads | task.stage->writes);
}

i64 bytes_of(const Task& task, int array, i64 size) {
  if (task.stage->role_of(array) == kScratch) return size * size_of(DType::kBFloat16);
  return bytes_of(array, task.batch->formats, size);
}

// Calls visit(piece, its position among the pieces of all the chunks).
template <class Visit>
void for_each_piece(const std::vector<Chunk>& chunks, Visit visit) {
  u32 position = 0;
  for (const Chunk& chunk : chunks) {
    for (const Piece& piece : chunk) visit(piece, position++);
  }
}

}  // namespace

bool Pipeline::is_on_the_host(const Task& task, int array) const {
  return array >= kMaster || (work_.has_host_gradients && task.stage->role_of(array) == kGradient);
}

bool Pipeline::travels(const Task& task, int array, Route route) const {
  return is_on_the_host(task, array) == (route == Route::kHostStateGpuUpdate);
}

// A task that uses nothing on the host is run on the GPU, where all its arrays are already.
Route Pipeline::route_of(const Task& task) const {
  for (const Operands& tensor : task.batch->tensors) {
    for (int array = 0; array < kMaxArrays; ++array) {
      if (is_on_the_host(task, array) && is_used(task, tensor, array)) return work_.route;
    }
  }
  return Route::kHostStateGpuUpdate;
}

TransferQueue& Pipeline::queue(Route route) {
  std::unique_ptr<TransferQueue>& found = queues_[route];
  if (!found) found = suppliers_.make_queue(route);
  return *found;
}

Backend& Pipeline::backend_for(const Task& task) {
  const Route route = route_of(task);
  return route == Route::kHostStateCpuUpdate ? *cpu_ : queue(route).gpu();
}

void Pipeline::plan(const std::vector<Task>& tasks, const StepArgs& args) {
  args_ = &args;
  i64 most_bytes = 0;
  for (const Task& task : tasks) {
    if (!task.stage->goes_over_elements()) continue;
    Schedule& schedule = schedules_[&task] = {route_of(task), {}, {}};
    queue(schedule.route);
    i64 bytes = 0;
    for (const Operands& tensor : task.batch->tensors) {
      if (tensor.size == 0) continue;
      TransferSize size{tensor.size, 0};
      for (int array = 0; array < kMaxArrays; ++array) {
        if (is_used(task, tensor, array) && travels(task, array, schedule.route)) {
          size.granule_bytes += bytes_of(task, array, kGranule);
        }
      }
      schedule.tensors.push_back(&tensor);
      schedule.sizes.push_back(size);
      bytes += granules_in(size.size) * size.granule_bytes;
    }
    most_bytes = std::max(most_bytes, bytes);
  }
  if (most_bytes > 0) ring_ = suppliers_.make_ring(most_bytes);
  for (auto& [task, schedule] : schedules_) cut(*task, schedule);
  follow_caller();  // only now, so that the copies wait for the last users of that new memory
}

void Pipeline::cut(const Task& task, Schedule& schedule) {
  if (schedule.tensors.empty()) return;
  schedule.chunks = plan_chunks(schedule.sizes, ring_.bytes / kRingBuffers);
  for (const Chunk& chunk : schedule.chunks) schedule.pieces += chunk.size();

  const bool has_sums = task.stage->action == Stage::kSum;
  const auto args_on = [&](Backend& backend) {
    StepArgs args = *args_;
    args.scalars = backend.workspace(std::size_t{schedule.pieces} * args.scalars_bytes);
    args.sums =
        has_sums ? static_cast<double*>(backend.workspace(schedule.pieces * kSumsBytes)) : nullptr;
    return args;
  };
  Backend& computing = backend_for(task);
  schedule.on_host = args_on(*cpu_);
  schedule.where_computed = &computing == cpu_.get() ? schedule.on_host : args_on(computing);
  if (task.program->has_sides) schedule.where_computed.sides = sides_on(computing);
  if (!has_sums && task.stage->sweep.sums.empty()) return;
  for (const Chunk& chunk : schedule.chunks) {
    Batch sized{task.batch->formats, {}};
    std::deque<Frame> frames;
    for (const Piece& piece : chunk) {
      const Frame* frame = schedule.tensors[piece.tensor]->frame;
      if (frame) frame = &frames.emplace_back(piece_of(*frame, piece.begin, piece.size));
      sized.tensors.push_back({{}, piece.size, 0, 0, nullptr, nullptr, frame});
    }
    task.reserve_on(computing, sized);
  }
}

Sides Pipeline::sides_on(Backend& computing) {
  if (&computing == cpu_.get()) return args_->sides;
  if (!sides_on_gpu_) {
    sides_on_gpu_ = args_->sides;
    sides_on_gpu_->sums =
        static_cast<double*>(computing.workspace(work_.side_sums * sizeof(double)));
    sides_on_gpu_->kept = static_cast<u8*>(computing.workspace(work_.kept_bytes));
  }
  return *sides_on_gpu_;
}

void Pipeline::run(const Task& task) {
  const Schedule& schedule = schedules_.at(&task);
  const bool has_sums = task.stage->action == Stage::kSum;
  const auto sums_of = [&](const Operands& tensor) {
    return args_->sums + tensor.tensor_index * kMaxSums;
  };
  if (has_sums) {
    for (const Operands& tensor : task.batch->tensors) std::fill_n(sums_of(tensor), kMaxSums, 0.0);
  }
  if (schedule.tensors.empty() || ScalarsHead::at(*args_, schedule.tensors[0]->tensor_index).idle)
    return;

  // Each piece has its tensor's scalars, and its own place in the stream of random numbers.
  for_each_piece(schedule.chunks, [&](const Piece& piece, u32 position) {
    ScalarsHead& own = ScalarsHead::at(schedule.on_host, position);
    const ScalarsHead& whole =
        ScalarsHead::at(*args_, schedule.tensors[piece.tensor]->tensor_index);
    std::memcpy(static_cast<void*>(&own), &whole, args_->scalars_bytes);
    own.stream.first_quad += static_cast<u64>(piece.begin) / 4;
    if (const Frame* frame = schedule.tensors[piece.tensor]->frame) {
      frame_at(schedule.on_host, position) = piece_of(*frame, piece.begin, piece.size);
    }
  });
  stream(task, schedule);
  if (task.program->stages.size() > 1) queue(schedule.route).wait();
  if (!has_sums) return;
  for_each_piece(schedule.chunks, [&](const Piece& piece, u32 position) {
    double* sums = sums_of(*schedule.tensors[piece.tensor]);
    for (int k = 0; k < kMaxSums; ++k) sums[k] += schedule.on_host.sums[position * kMaxSums + k];
  });
}

// Returns once the last copy has been started.
void Pipeline::stream(const Task& task, const Schedule& schedule) {
  TransferQueue& copies = queue(schedule.route);
  copies.open();
  const std::unique_ptr<TransferQueue, void (*)(TransferQueue*)> closer(
      &copies, [](TransferQueue* open) { open->close(); });
  std::deque<Window> windows;
  auto next = schedule.chunks.begin();
  u32 fetched = 0;
  const auto await_next = [&] {
    for (; next != schedule.chunks.end() && windows.size() < kRingBuffers;
         fetched += next++->size()) {
      windows.push_back(fetch(task, schedule, *next, fetched));
    }
    if (!windows.empty()) copies.await(windows.front().buffer);
  };
  Backend& backend = backend_for(task);
  await_next();  // the only long wait: it includes the making of the gradients
  backend.in_quick_succession([&] {
    for (; !windows.empty(); windows.pop_front(), await_next()) {
      task.run_on(backend, windows.front().pieces, schedule.where_computed);
      copies.send_back(windows.front().buffer, windows.front().returns);
    }
  });
}

Pipeline::Window Pipeline::fetch(const Task& task, const Schedule& schedule, const Chunk& chunk,
                                 u32 first_piece) {
  TransferQueue& copies = queue(schedule.route);
  Window window{copies.next_buffer(), {task.batch->formats, {}}, {}};
  std::vector<Copy> arrivals;
  u32 position = first_piece;
  for (const Piece& piece : chunk) {
    const Operands& whole = *schedule.tensors[piece.tensor];
    Operands part{{}, piece.size, position++, 0, nullptr, nullptr};
    if (whole.frame) part.frame = &frame_at(schedule.on_host, part.tensor_index);
    i64 offset = window.buffer * (ring_.bytes / kRingBuffers) + piece.offset;
    for (int array = 0; array < kMaxArrays; ++array) {
      if (!is_used(task, whole, array)) continue;
      u8* own = static_cast<u8*>(whole.arrays[array]) + bytes_of(task, array, piece.begin);
      part.arrays[array] = own;
      if (!travels(task, array, schedule.route)) continue;
      void* staged = part.arrays[array] = ring_.memory + offset;
      const std::size_t bytes = bytes_of(task, array, piece.size);
      const u16 role = task.stage->role_of(array);
      if (task.stage->reads & role) arrivals.push_back({staged, own, bytes});
      if (task.stage->writes & role) window.returns.push_back({own, staged, bytes});
      offset += granules_in(piece.size) * bytes_of(task, array, kGranule);
    }
    window.pieces.tensors.push_back(part);
  }

  // The pieces' scalars go to the GPU with the first chunk, and their sums return with the last.
  const StepArgs &host = schedule.on_host, &computed = schedule.where_computed;
  if (first_piece == 0 && computed.scalars != host.scalars) {
    arrivals.insert(arrivals.begin(), {computed.scalars, host.scalars,
                                       std::size_t{schedule.pieces} * host.scalars_bytes});
  }
  if (position == schedule.pieces && computed.sums != host.sums) {
    window.returns.push_back({host.sums, computed.sums, schedule.pieces * kSumsBytes});
  }
  // So do the side spaces of the whole worklist, which are small.
  if (computed.sides.kept != host.sides.kept) {
    const std::size_t bytes = task.stage->sweep.sums.empty() ? 0 : work_.side_sums * sizeof(double);
    if (first_piece == 0) {
      arrivals.push_back({computed.sides.kept, host.sides.kept, std::size_t(work_.kept_bytes)});
      arrivals.push_back({computed.sides.sums, host.sides.sums, bytes});
    }
    if (position == schedule.pieces) {
      window.returns.push_back({host.sides.sums, computed.sides.sums, bytes});
    }
  }
  copies.fetch(window.buffer, arrivals);
  return window;
}

void Pipeline::follow_caller() {
  for (const auto& [route, copies] : queues_) copies->follow_caller();
}

void Pipeline::wait() {
  for (const auto& [route, copies] : queues_) copies->wait();
}

}  // namespace fo
