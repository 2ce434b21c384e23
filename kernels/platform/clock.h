#pragma once

#include <atomic>

#include "absl/base/no_destructor.h"
#include "absl/time/clock.h"
#include "kernels/base/cancellation.h"

namespace carls {

// The time of servers and their clients. This class itself is the system's.
class Clock {
 public:
  virtual ~Clock() = default;

  virtual absl::Time Now() { return absl::Now(); }
  // Returns true, as soon as it can, if `cancellation` is cancelled.
  virtual bool Sleep(absl::Duration time, Cancellation& cancellation) {
    return cancellation.Await(time);
  }
};

// Unless it is null, it takes the place of the system's in the whole process.
inline std::atomic<Clock*> substitute_clock = nullptr;

inline Clock& TheClock() {
  static absl::NoDestructor<Clock> system;
  Clock* const substitute = substitute_clock;
  return substitute != nullptr ? *substitute : *system;
}

}  // namespace carls
