#pragma once

#include <sched.h>
#include <algorithm>
#include <cfenv>
#include <climits>
#include <cmath>
#include <cstdlib>
#include <deque>
#include <functional>
#include <thread>
#include <utility>
#include <vector>

#include "absl/functional/bind_front.h"
#include "absl/strings/numbers.h"
#include "absl/synchronization/mutex.h"
#include "kernels/base/machine.h"
#include "kernels/base/threads.h"
#include "kernels/platform/guarded.h"

namespace carls {

// The most threads that a call should use: CARLS_NUM_THREADS if that is set,
// or else the cores' time that a container allows. It is read once.
inline int ThreadLimit() {
  static const int limit = [] {
    const char* text = std::getenv("CARLS_NUM_THREADS");
    if (int count; text && absl::SimpleAtoi(text, &count) && count > 0)
      return count;
    return static_cast<int>(
        std::clamp<double>(std::ceil(CoreQuota()), 1, INT_MAX));
  }();
  return limit;
}

// That, or the cores of this thread's affinity if they are fewer.
inline int UsableCores() {
  cpu_set_t cores[16];  // One set holds 1,024.
  const int count = sched_getaffinity(0, sizeof(cores), cores) == 0
                        ? CPU_COUNT_S(sizeof(cores), cores)
                        : std::thread::hardware_concurrency();
  return std::clamp(count, 1, ThreadLimit());
}

// Its threads flush denormals and round to nearest, as TensorFlow's do. Its end
// waits for all tasks.
class ThreadPool {
 public:
  explicit ThreadPool(int count = UsableCores())
      : threads_(count, absl::bind_front(&ThreadPool::Schedule, this)) {
    for (int i = 0; i < count; ++i) {
      workers_.emplace_back([this] {
        std::fesetround(FE_TONEAREST);
        const ScopedFlushDenormals flush_denormals;
        while (const std::function<void()> task = Take()) task();
      });
    }
  }

  ~ThreadPool() {
    for (size_t i = 0; i < workers_.size(); ++i) Schedule(nullptr);
    for (std::thread& worker : workers_) worker.join();
  }

  // For use while the pool lasts.
  const Threads& threads() const { return threads_; }

 private:
  // A null task ends a thread.
  void Schedule(std::function<void()> task) {
    absl::MutexLock lock(mutex_);
    tasks_.push_back(std::move(task));
    has_task_.Signal();
  }

  std::function<void()> Take() {
    absl::MutexLock lock(mutex_);
    while (tasks_.empty()) has_task_.Wait(&mutex_);
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  const Threads threads_;
  absl::Mutex mutex_;
  absl::CondVar has_task_;
  std::deque<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::thread> workers_;
};

}  // namespace carls
