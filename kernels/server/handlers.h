#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "kernels/base/threads.h"
#include "kernels/server/catalog.h"
#include "kernels/service/transport.h"

namespace carls {

// How each method's calls have ended, and how long they took. Safe to call from
// many threads.
class CallTally {
 public:
  static constexpr std::array kBucketSeconds = {
      1e-4,  2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01,
      0.025, 0.05,   0.1,  0.25, 1.0,    10.0};

  struct Calls {
    std::map<absl::StatusCode, int64_t> by_code;
    // By the first bucket that is long enough. The last is for all the rest.
    std::array<int64_t, kBucketSeconds.size() + 1> by_time = {};
    double seconds = 0;
  };

  void Note(const std::string& method, absl::StatusCode code, double seconds) {
    const auto bucket =
        std::lower_bound(kBucketSeconds.begin(), kBucketSeconds.end(), seconds);
    absl::MutexLock lock(mutex_);
    Calls& calls = by_method_[method];
    ++calls.by_code[code];
    ++calls.by_time[bucket - kBucketSeconds.begin()];
    calls.seconds += seconds;
  }

  std::map<std::string, Calls> ByMethod() const {
    absl::MutexLock lock(mutex_);
    return by_method_;
  }

 private:
  mutable absl::Mutex mutex_;
  std::map<std::string, Calls> by_method_ ABSL_GUARDED_BY(mutex_);
};

// The handler of each method of the service. The arguments must outlive them.
std::vector<Method> ServiceMethods(Catalog& catalog, CallTally& tally,
                                   const Threads& threads);

}  // namespace carls
