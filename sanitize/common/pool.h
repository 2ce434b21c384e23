#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "kernels/base/threads.h"

namespace carls::sanitize {

// A thread pool that the sanitizers can see into, unlike TensorFlow's.
class Pool {
 public:
  explicit Pool(size_t size) {
    while (workers_.size() < size) workers_.emplace_back([this] { Work(); });
  }

  ~Pool() {
    for (size_t i = 0; i < workers_.size(); ++i) Schedule(nullptr);
    for (std::thread& worker : workers_) worker.join();
  }

  Threads threads() {
    return Threads(workers_.size() + 1, [this](std::function<void()> task) {
      Schedule(std::move(task));
    });
  }

 private:
  // A null task ends a worker.
  void Schedule(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    ready_.notify_one();
  }

  std::function<void()> Take() {
    std::unique_lock lock(mutex_);
    ready_.wait(lock, [&] { return !tasks_.empty(); });
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  void Work() {
    while (const std::function<void()> task = Take()) task();
  }

  std::mutex mutex_;
  std::condition_variable ready_;
  std::deque<std::function<void()>> tasks_;
  std::vector<std::thread> workers_;
};

}  // namespace carls::sanitize
