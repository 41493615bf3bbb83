#include "torch/python_queue.h"

#include <pybind11/stl.h>

namespace fo {
namespace {

class PythonQueue final : public TransferQueue {
 public:
  PythonQueue(py::object queue, std::unique_ptr<Backend> backend)
      : queue_(std::move(queue)), backend_(std::move(backend)) {}
  ~PythonQueue() override { wait(); }

  void follow_caller() override { call("follow_caller"); }
  void open() override { call("open"); }
  void close() noexcept override { call("close"); }
  int next_buffer() override { return call<int>("next_buffer"); }
  void fetch(int buffer, const std::vector<Copy>& copies) override {
    call("fetch", buffer, spelled(copies));
  }
  void await(int buffer) override { call("await_buffer", buffer); }
  Backend& gpu() override { return *backend_; }
  void send_back(int buffer, const std::vector<Copy>& copies) override {
    call("send_back", buffer, spelled(copies));
  }
  void wait() override { call("wait"); }

 private:
  template <class Result = void, class... Argument>
  Result call(const char* name, const Argument&... arguments) {
    const py::gil_scoped_acquire gil;
    return queue_.attr(name)(arguments...).template cast<Result>();
  }

  static std::vector<std::array<u64, 3>> spelled(const std::vector<Copy>& copies) {
    std::vector<std::array<u64, 3>> words;
    for (const auto& [to, from, bytes] : copies)
      words.push_back({bit_cast<u64>(to), bit_cast<u64>(from), bytes});
    return words;
  }

  py::object queue_;
  std::unique_ptr<Backend> backend_;
};

}  // namespace

std::unique_ptr<TransferQueue> make_python_queue(py::object queue,
                                                 std::unique_ptr<Backend> backend) {
  return std::make_unique<PythonQueue>(std::move(queue), std::move(backend));
}

}  // namespace fo
