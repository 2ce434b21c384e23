#pragma once

#include <utility>

#include "absl/synchronization/mutex.h"

namespace carls {

// A reader's lock that its thread may take again. While it is held, no other
// thread that the holder waits for may ask for it: a writer could be between.
class SharedLock {
 public:
  explicit SharedLock(absl::Mutex& mutex) ABSL_NO_THREAD_SAFETY_ANALYSIS
      : outer_(std::exchange(held_, &mutex)) {
    if (outer_ != held_) mutex.lock_shared();
  }
  SharedLock(const SharedLock&) = delete;
  SharedLock& operator=(const SharedLock&) = delete;
  ~SharedLock() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    if (outer_ != held_) std::exchange(held_, outer_)->unlock_shared();
  }

  static bool IsHeld() { return held_ != nullptr; }

 private:
  static inline thread_local absl::Mutex* held_ = nullptr;
  absl::Mutex* const outer_;
};

}  // namespace carls
