#ifndef CARLS_KERNELS_TABLE_CANCELLATION_H_
#define CARLS_KERNELS_TABLE_CANCELLATION_H_

#include <functional>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace carls {

// Lets one thread end what another is waiting for.
class Cancellation {
 public:
  void Cancel() {
    absl::MutexLock lock(mutex_);
    cancelled_ = true;
    if (interrupt_) interrupt_();
  }

  // Sleeps for `time` at most, and says whether Cancel was called.
  bool Await(absl::Duration time = absl::ZeroDuration()) {
    absl::MutexLock lock(mutex_);
    return mutex_.AwaitWithTimeout(absl::Condition(&cancelled_), time);
  }

  // Sets what Cancel calls, or null. It is called now if that has happened.
  void SetInterrupt(std::function<void()> interrupt) {
    absl::MutexLock lock(mutex_);
    interrupt_ = std::move(interrupt);
    if (cancelled_ && interrupt_) interrupt_();
  }

 private:
  absl::Mutex mutex_;
  bool cancelled_ ABSL_GUARDED_BY(mutex_) = false;
  std::function<void()> interrupt_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace carls

#endif  // CARLS_KERNELS_TABLE_CANCELLATION_H_
