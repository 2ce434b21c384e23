#pragma once

#include <functional>
#include <memory>

#include "kernels/base/threads.h"

namespace carls {

// Runs work that nobody waits for, one piece at a time, on a caller's pool. The
// work must be such that it may as well fail or never run. Safe to call from
// many threads.
class BackgroundJob {
 public:
  BackgroundJob();
  // Cancels the work, and waits if it is under way. So does a fork wait.
  ~BackgroundJob();

  bool IsBusy() const;
  // Does nothing if it is busy. `pool` has more than one thread.
  void Start(const Threads& pool, std::function<void(const Threads&)> work);

 private:
  struct Shared;
  const std::shared_ptr<Shared> shared_;
};

}  // namespace carls
