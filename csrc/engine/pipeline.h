// The windows of GPU parameters whose state is on the host. A window is one chunk: while it is
// computed, the next chunks arrive and the one before goes back.
#pragma once

#include <map>

#include "backend/chunks.h"
#include "engine/windows.h"
#include "engine/worklist.h"

namespace fo {

// The memory of the kRingBuffers buffers that chunks pass through, on the side that computes.
struct Ring {
  u8* memory;
  i64 bytes;
};

class Pipeline final : public Windows {
 public:
  // Both are called only while the executor is being made.
  struct Suppliers {
    std::function<std::unique_ptr<TransferQueue>(Route)> make_queue;
    std::function<Ring(i64 bytes_of_one_task)> make_ring;
  };

  // `cpu` holds the counts and the scalars on either route.
  Pipeline(const Worklist& work, std::unique_ptr<Backend> cpu, Suppliers suppliers)
      : work_(work), cpu_(std::move(cpu)), suppliers_(std::move(suppliers)) {}

  Backend& backend_of_state() override { return *cpu_; }
  Backend& backend_for(const Task& task) override;
  bool cuts_tensors() const override { return true; }
  void plan(std::vector<Task>& tasks, const StepArgs& args) override;
  void run(const Task& task) override;
  void follow_caller() override;
  void wait() override;

 private:
  // How one task's tensors are cut. Each piece acts as a tensor, with a record of its own.
  struct Schedule {
    Route route;
    Arrays arrays;                              // those that the task uses
    std::vector<const Operands*> tensors = {};  // those that have elements
    std::vector<TransferSize> sizes = {};
    std::vector<Chunk> chunks = {};
    u32 pieces = 0;
    StepArgs on_host = {}, where_computed = {};
  };

  // A chunk that has one of the ring's buffers.
  struct Window {
    int buffer;
    Batch pieces;
    std::vector<Copy> returns;
  };

  Route route_of(const Task& task) const;
  TransferQueue& queue(Route route);
  Sides sides_on(Backend& computing);
  void cut(const Task& task, Schedule& schedule);
  void stream(const Task& task, const Schedule& schedule, u16 written);
  Window fetch(const Task& task, const Schedule& schedule, const Chunk& chunk, u32 first_piece,
               u16 written);

  const Worklist& work_;
  std::unique_ptr<Backend> cpu_;
  Suppliers suppliers_;
  const StepArgs* args_ = nullptr;
  Ring ring_{};
  std::optional<Sides> sides_on_gpu_;  // a copy, for the passes that run there
  std::map<const Task*, Schedule> schedules_;
  std::map<Route, std::unique_ptr<TransferQueue>> queues_;  // last, since destroying one waits
};

}  // namespace fo
