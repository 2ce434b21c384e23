#include "kernels/platform/thread_pool.h"

#include <sched.h>
#include <algorithm>
#include <cfenv>
#include <climits>
#include <cmath>
#include <cstdlib>
#include <utility>

#include "absl/functional/bind_front.h"
#include "absl/strings/numbers.h"
#include "kernels/base/machine.h"
#include "kernels/platform/denormals.h"

namespace carls {

int ThreadLimit() {
  static const int limit = [] {
    const char* text = std::getenv("CARLS_NUM_THREADS");
    if (int count; text && absl::SimpleAtoi(text, &count) && count > 0)
      return count;
    return static_cast<int>(
        std::clamp<double>(std::ceil(CoreQuota()), 1, INT_MAX));
  }();
  return limit;
}

int UsableCores() {
  cpu_set_t cores[16];  // One set holds 1,024.
  const int count = sched_getaffinity(0, sizeof(cores), cores) == 0
                        ? CPU_COUNT_S(sizeof(cores), cores)
                        : std::thread::hardware_concurrency();
  return std::clamp(count, 1, ThreadLimit());
}

ThreadPool::ThreadPool(int count)
    : threads_(count, absl::bind_front(&ThreadPool::Schedule, this)) {
  for (int i = 0; i < count; ++i) {
    workers_.emplace_back([this] {
      std::fesetround(FE_TONEAREST);
      const ScopedFlushDenormals flush_denormals;
      while (const std::function<void()> task = Take()) task();
    });
  }
}

ThreadPool::~ThreadPool() {
  for (size_t i = 0; i < workers_.size(); ++i) Schedule(nullptr);
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::Schedule(std::function<void()> task) {
  absl::MutexLock lock(mutex_);
  tasks_.push_back(std::move(task));
  has_task_.Signal();
}

std::function<void()> ThreadPool::Take() {
  absl::MutexLock lock(mutex_);
  while (tasks_.empty()) has_task_.Wait(&mutex_);
  std::function<void()> task = std::move(tasks_.front());
  tasks_.pop_front();
  return task;
}

}  // namespace carls
