// OpenMP's threads, for one piece of work or for a quick series of them.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <thread>

namespace fo::cpu {

class ThreadPool {
 public:
  explicit ThreadPool(int threads) : threads_(threads) {}

  int size() const { return threads_; }

  // Runs `work` on this thread and on the others, and returns when all that began it have ended.
  void share(const std::function<void()>& work) {
    if (!is_on_call_) {
#pragma omp parallel num_threads(threads_)
      work();
      return;
    }
    work_ = &work;
    round_ += 1;
    work();
    work_ = nullptr;
    while (busy_ > 0) std::this_thread::yield();
  }

  // Runs `calls` on this thread while the others stay awake for what it shares. Between regions
  // they would sleep, wherever a second thread of the process has a team of its own.
  void stand_by(const std::function<void()>& calls) {
    std::exception_ptr error;
    const std::thread::id caller = std::this_thread::get_id();
    is_on_call_ = true;
#pragma omp parallel num_threads(threads_)
    if (std::this_thread::get_id() != caller) {
      serve();
    } else {
      try {
        calls();
      } catch (...) {
        error = std::current_exception();
      }
      is_on_call_ = false;
    }
    if (error) std::rethrow_exception(error);
  }

 private:
  void serve() {
    for (unsigned seen = 0; is_on_call_; std::this_thread::yield()) {
      if (round_ == seen) continue;
      seen = round_;
      busy_ += 1;  // before looking, so that share() either waits or has already withdrawn the work
      if (const std::function<void()>* work = work_) (*work)();
      busy_ -= 1;
    }
  }

  int threads_;
  std::atomic<bool> is_on_call_{false};
  std::atomic<const std::function<void()>*> work_{nullptr};
  std::atomic<unsigned> round_{0};
  std::atomic<int> busy_{0};
};

}  // namespace fo::cpu
