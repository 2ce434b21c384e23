#pragma once

#include <atomic>
#include <deque>

#include "kernels/model/gradient.h"
#include "kernels/rows/rows.h"

namespace carls {

// The keys that were removed lately, so that a gradient from before a removal
// cannot undo it. Each removal has a stamp above all earlier ones, also after a
// crash has lost some. Safe to call from many threads.
class RemovalLog {
 public:
  struct Entry {
    int64_t stamp;
    uint64_t fingerprint;
  };
  // What outlasts a restart.
  struct State {
    // The removals up to this stamp are no longer listed.
    int64_t forgotten = 0;
    std::vector<Entry> entries;
  };

  // With the entries after this stamp alone.
  State Since(int64_t stamp) const;
  // Takes what another log has had since it was as this one is.
  void Extend(const State& later);
  int64_t last_stamp() const { return last_stamp_; }

  void Record(Keys keys);

  // Drops each gradient's terms for the keys removed since its forward pass. If
  // the log does not reach back that far, also for all keys without a row.
  void DropRemoved(absl::Span<Gradient> gradients, const Rows& rows) const;

 private:
  mutable absl::Mutex mutex_;
  int64_t forgotten_ ABSL_GUARDED_BY(mutex_) = 0;
  std::deque<Entry> entries_ ABSL_GUARDED_BY(mutex_);
  std::atomic<int64_t> last_stamp_ = 0;
};

}  // namespace carls
