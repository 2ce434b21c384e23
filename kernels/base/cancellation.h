#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace carls {

// Lets one thread end what another is doing or waiting for.
class Cancellation {
 public:
  Cancellation() = default;
  // For a cause that cannot call Cancel: IsCancelled asks `poll` now and then.
  explicit Cancellation(std::function<bool()> poll) : poll_(std::move(poll)) {}

  void Cancel() {
    absl::MutexLock lock(mutex_);
    cancelled_ = true;
    if (interrupt_) interrupt_();
  }

  bool IsCancelled() {
    constexpr uint32_t kPollEvery = 64;
    if (poll_ && ++checks_ % kPollEvery == 0 && poll_()) Cancel();
    return cancelled_;
  }

  // Sleeps for `time` at most, and says whether Cancel was called.
  bool Await(absl::Duration time = absl::ZeroDuration()) {
    absl::MutexLock lock(mutex_);
    const auto cancelled = [this] { return cancelled_.load(); };
    return mutex_.AwaitWithTimeout(absl::Condition(&cancelled), time);
  }

  // Sets what Cancel calls, or null. It is called now if that has happened.
  void SetInterrupt(std::function<void()> interrupt) {
    absl::MutexLock lock(mutex_);
    interrupt_ = std::move(interrupt);
    if (cancelled_ && interrupt_) interrupt_();
  }

 private:
  const std::function<bool()> poll_;
  std::atomic<uint32_t> checks_ = 0;
  absl::Mutex mutex_;
  std::atomic<bool> cancelled_ = false;  // Set under the lock.
  std::function<void()> interrupt_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace carls
