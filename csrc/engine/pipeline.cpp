#include "engine/pipeline.h"

#include <cstring>
#include <deque>

#include "engine/frames.h"

namespace fo {
namespace {

bool travels(const Array& array, Route route) {
  return (array.location == Location::kHost) == (route == Route::kHostStateGpuUpdate);
}

bool is_used(const Task& task, const Array& array) {
  return array.role & (task.reads() | task.writes());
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

// A task that uses nothing on the host is run on the GPU, where all its arrays are already.
Route Pipeline::route_of(const Task& task) const {
  for (const Array& array : task.job.batch->arrays) {
    if (array.location != Location::kHost || !is_used(task, array)) continue;
    for (const Operands& tensor : task.job.batch->tensors) {
      if (tensor.arrays[array.position]) return work_.route;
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

void Pipeline::plan(std::vector<Task>& tasks, const StepArgs& args) {
  args_ = &args;
  i64 most_bytes = 0;
  for (const Task& task : tasks) {
    if (!task.goes_over_elements()) continue;
    Schedule& schedule = schedules_[&task] = {route_of(task), {}};
    for (const Array& array : task.job.batch->arrays) {
      if (is_used(task, array)) schedule.arrays.push_back(array);
    }
    queue(schedule.route);
    i64 bytes = 0;
    for (const Operands& tensor : task.job.batch->tensors) {
      if (tensor.size == 0) continue;
      TransferSize size{tensor.size, 0};
      for (const Array& array : schedule.arrays) {
        if (tensor.arrays[array.position] && travels(array, schedule.route)) {
          size.granule_bytes += array.bytes_for(kGranule);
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

  const auto args_on = [&](Backend& backend) {
    StepArgs args = *args_;
    args.scalars = backend.workspace(std::size_t{schedule.pieces} * args.scalars_bytes);
    args.sides = sides_on(backend);
    return args;
  };
  Backend& computing = backend_for(task);
  schedule.on_host = args_on(*cpu_);
  schedule.where_computed = &computing == cpu_.get() ? schedule.on_host : args_on(computing);
  if (task.pass.sums.empty()) return;
  for (const Chunk& chunk : schedule.chunks) {
    Batch sized{task.job.batch->formats, {}};
    std::deque<Frame> frames;
    for (const Piece& piece : chunk) {
      Frame* frame = schedule.tensors[piece.tensor]->frame;
      if (frame) frame = &frames.emplace_back(piece_of(*frame, piece.begin, piece.size));
      sized.tensors.emplace_back(Operands{piece.size}).frame = frame;
    }
    computing.plan({task.job.kernel, &sized}, task.pass, args_->sides);
  }
}

Sides Pipeline::sides_on(Backend& computing) {
  if (&computing == cpu_.get() || work_.sums + work_.kept_bytes == 0) return args_->sides;
  if (!sides_on_gpu_) {
    sides_on_gpu_ = args_->sides;
    sides_on_gpu_->sums = static_cast<double*>(computing.workspace(work_.sums * sizeof(double)));
    sides_on_gpu_->kept = static_cast<u8*>(computing.workspace(work_.kept_bytes));
  }
  return *sides_on_gpu_;
}

void Pipeline::run(const Task& task) {
  const Schedule& schedule = schedules_.at(&task);
  if (schedule.tensors.empty()) return;
  const bool is_skipped = ScalarsHead::at(*args_, schedule.tensors[0]->tensor_index).idle;
  if (is_skipped && !task.pass.outline.takes_statistics) return;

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
  stream(task, schedule, is_skipped ? 0 : task.writes());
  if (task.program->stages.size() > 1 || !task.pass.sums.empty()) queue(schedule.route).wait();
}

// Sends back the arrays whose Roles are `written`. Returns once the last copy has been started.
void Pipeline::stream(const Task& task, const Schedule& schedule, u16 written) {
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
      windows.push_back(fetch(task, schedule, *next, fetched, written));
    }
    if (!windows.empty()) copies.await(windows.front().buffer);
  };
  Backend& backend = backend_for(task);
  await_next();  // the only long wait: it includes the making of the gradients
  backend.in_quick_succession([&] {
    for (; !windows.empty(); windows.pop_front(), await_next()) {
      const Job job{task.job.kernel, &windows.front().pieces};
      const StepArgs& args = schedule.where_computed;
      backend.run(job, task.pass, backend.plan(job, task.pass, args.sides), args);
      copies.send_back(windows.front().buffer, windows.front().returns);
    }
  });
}

Pipeline::Window Pipeline::fetch(const Task& task, const Schedule& schedule, const Chunk& chunk,
                                 u32 first_piece, u16 written) {
  TransferQueue& copies = queue(schedule.route);
  Window window{copies.next_buffer(), {task.job.batch->formats, {}}, {}};
  std::vector<Copy> arrivals;
  u32 position = first_piece;
  for (const Piece& piece : chunk) {
    const Operands& whole = *schedule.tensors[piece.tensor];
    Operands operands{piece.size, position++, whole.whole_index};
    if (whole.frame) operands.frame = &frame_at(schedule.on_host, operands.tensor_index);
    i64 offset = window.buffer * (ring_.bytes / kRingBuffers) + piece.offset;
    for (const Array& array : schedule.arrays) {
      void* own = operands.arrays[array.position] = array.in(whole, piece.begin);
      if (!own || !travels(array, schedule.route)) continue;
      void* staged = operands.arrays[array.position] = ring_.memory + offset;
      const std::size_t bytes = array.bytes_for(piece.size);
      if (array.role & task.reads()) arrivals.push_back({staged, own, bytes});
      if (array.role & written) window.returns.push_back({own, staged, bytes});
      offset += granules_in(piece.size) * array.bytes_for(kGranule);
    }
    window.pieces.tensors.push_back(operands);
  }

  // The pieces' records and the worklist's side spaces, which are small, go to the GPU with the
  // first chunk. The sums return with the last.
  const StepArgs &host = schedule.on_host, &gpu = schedule.where_computed;
  if (gpu.scalars != host.scalars) {
    const std::size_t of_sums = task.pass.sums.empty() ? 0 : work_.sums * sizeof(double);
    const std::size_t of_kept = task.pass.outline.has_inputs ? work_.kept_bytes : 0;
    if (first_piece == 0) {
      arrivals.insert(arrivals.begin(), {gpu.scalars, host.scalars,
                                         std::size_t{schedule.pieces} * host.scalars_bytes});
      if (of_kept) arrivals.push_back({gpu.sides.kept, host.sides.kept, of_kept});
      if (of_sums) arrivals.push_back({gpu.sides.sums, host.sides.sums, of_sums});
    }
    if (position == schedule.pieces && of_sums) {
      window.returns.push_back({host.sides.sums, gpu.sides.sums, of_sums});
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
