#pragma once

#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "kernels/base/threads.h"

namespace carls {

// The most threads that a call should use: CARLS_NUM_THREADS if that is set,
// or else the cores' time that a container allows. It is read once.
int ThreadLimit();
// That, or the cores of this thread's affinity if they are fewer.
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
