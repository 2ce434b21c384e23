#pragma once

#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "kernels/base/threads.h"

namespace carls {

// How many cores this process may use.
int UsableCores();

// Its threads flush denormals and round to nearest, as TensorFlow's do. Its end
// waits for all tasks.
class ThreadPool {
 public:
  explicit ThreadPool(int count = UsableCores());
  ~ThreadPool();

  // For use while the pool lasts.
  const Threads& threads() const { return threads_; }

 private:
  // A null task ends a thread.
  void Schedule(std::function<void()> task);
  std::function<void()> Take();

  const Threads threads_;
  absl::Mutex mutex_;
  absl::CondVar has_task_;
  std::deque<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::thread> workers_;
};

}  // namespace carls
