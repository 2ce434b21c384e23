#pragma once

#include <map>
#include <thread>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "kernels/platform/clock.h"

namespace carls::test {

// The process's clock while it lives. Time passes only when the thread that
// made it sleeps, and other threads then wake one at a time.
class FakeClock final : public Clock {
 public:
  FakeClock() { substitute_clock = this; }
  ~FakeClock() override { substitute_clock = nullptr; }

  absl::Time Now() override {
    absl::MutexLock lock(mutex_);
    return now_;
  }

  bool Sleep(absl::Duration time, Cancellation& cancellation) override {
    if (std::this_thread::get_id() != owner_) return Wait(time, cancellation);
    if (!cancellation.Await()) Advance(time);
    return cancellation.Await();
  }

  // Returns once each thread that it has woken sleeps again, or has ended.
  void Advance(absl::Duration time) {
    absl::MutexLock lock(mutex_);
    const absl::Time end = now_ + std::max(time, absl::ZeroDuration());
    while (!sleepers_.empty() && sleepers_.begin()->first <= end) {
      now_ = sleepers_.begin()->first;
      *sleepers_.begin()->second = true;
      sleepers_.erase(sleepers_.begin());
      all_asleep_ = false;
      mutex_.Await(absl::Condition(&all_asleep_));
    }
    now_ = end;
  }

  // For threads that have just been started.
  void AwaitSleepers(size_t count) {
    absl::MutexLock lock(mutex_);
    const auto are_there = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return sleepers_.size() >= count;
    };
    mutex_.Await(absl::Condition(&are_there));
  }

 private:
  // What a thread holds from when Advance wakes it.
  struct Turn {
    ~Turn() {
      if (clock == nullptr) return;
      absl::MutexLock lock(clock->mutex_);
      clock->all_asleep_ = true;
    }
    FakeClock* clock = nullptr;
  };

  bool Wait(absl::Duration time, Cancellation& cancellation) {
    thread_local Turn turn;
    bool is_due = false, is_cancelled = false;
    cancellation.SetInterrupt([&] {
      absl::MutexLock lock(mutex_);
      is_cancelled = true;
    });
    {
      absl::MutexLock lock(mutex_);
      const auto place = sleepers_.emplace(now_ + time, &is_due);
      if (std::exchange(turn.clock, nullptr)) all_asleep_ = true;
      const auto is_over = [&] { return is_due || is_cancelled; };
      mutex_.Await(absl::Condition(&is_over));
      if (is_due) {
        turn.clock = this;
      } else {
        sleepers_.erase(place);
      }
    }
    cancellation.SetInterrupt(nullptr);
    return is_cancelled;
  }

  const std::thread::id owner_ = std::this_thread::get_id();
  absl::Mutex mutex_;
  absl::Time now_ ABSL_GUARDED_BY(mutex_) = absl::UnixEpoch();
  std::multimap<absl::Time, bool*> sleepers_ ABSL_GUARDED_BY(mutex_);
  bool all_asleep_ ABSL_GUARDED_BY(mutex_) = true;
};

}  // namespace carls::test
