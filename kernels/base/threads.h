#pragma once

#include <cfenv>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"

namespace carls {

inline size_t CeilDiv(size_t a, size_t b) { return (a + b - 1) / b; }
inline size_t RoundUp(size_t a, size_t b) { return CeilDiv(a, b) * b; }

// One of so many parts of a span, which are about equally long.
template <class Span>
Span PartOf(Span all, size_t part, size_t parts) {
  const size_t begin = all.size() * part / parts;
  return all.subspan(begin, all.size() * (part + 1) / parts - begin);
}

class Cancellation;

// Thrown by a long read that was cancelled.
struct Cancelled {};

// What a caller lends to one call: parallel loops on its thread pool, and a way
// to call it off.
class Threads {
 public:
  using Schedule = std::function<void(std::function<void()>)>;

  // Only the calling thread.
  Threads() = default;
  Threads(size_t count, Schedule schedule, Cancellation* cancellation = nullptr)
      : count_(count),
        schedule_(std::move(schedule)),
        cancellation_(cancellation) {}

  size_t count() const { return count_; }
  Cancellation* cancellation() const { return cancellation_; }  // Or null.

  Threads With(Cancellation* cancellation) const {
    return Threads(count_, schedule_, cancellation);
  }
  Threads Half() const {
    return Threads(CeilDiv(count_, 2), schedule_, cancellation_);
  }
  bool IsCancelled() const;
  // For work that changes nothing, to call every few milliseconds.
  void ThrowIfCancelled() const;

  // For BackgroundJob, whose task may outlast the call. It needs more than one
  // thread.
  void Start(std::function<void()> task) const { schedule_(std::move(task)); }

  // Calls body(begin, end) on the pieces of [0, total), each `grain` long but
  // the last. The caller works too and waits only for pieces under way, so it
  // may hold a lock that the pool's threads wait for. Every piece runs in the
  // caller's floating-point mode, and an exception reaches the caller.
  void For(size_t total, size_t grain,
           absl::FunctionRef<void(size_t begin, size_t end)> body) const;

  // Calls work(i) for each i of [0, total), even if some throw a Failure.
  // Returns that of the lowest i, so the error does not depend on the threads.
  absl::Status TryEach(size_t total, size_t grain,
                       absl::FunctionRef<void(size_t)> work) const;

 private:
  size_t count_ = 1;
  Schedule schedule_;
  Cancellation* cancellation_ = nullptr;
};

// A grain that is worth waking a thread for, when an item costs about as much
// as reading `floats_per_item` floats.
inline size_t Grain(size_t floats_per_item) {
  return CeilDiv(65536, floats_per_item + 32);
}

// Sets this thread's rounding and handling of denormals for a scope.
// FE_DFL_ENV keeps denormals, which TensorFlow's threads flush to zero.
class ScopedFloatMode {
 public:
  explicit ScopedFloatMode(const std::fenv_t* mode) {
    std::fegetenv(&before_);
    std::fesetenv(mode);
  }
  ScopedFloatMode(const ScopedFloatMode&) = delete;
  ScopedFloatMode& operator=(const ScopedFloatMode&) = delete;
  ~ScopedFloatMode() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_;
};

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
