#pragma once

#include <atomic>
#include <deque>

#include "absl/time/clock.h"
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
  State Since(int64_t stamp) const {
    absl::MutexLock lock(mutex_);
    const auto first = std::partition_point(
        entries_.begin(), entries_.end(),
        [&](const Entry& entry) { return entry.stamp <= stamp; });
    return {forgotten_, {first, entries_.end()}};
  }

  // Takes what another log has had since it was as this one is.
  void Extend(const State& later) {
    absl::MutexLock lock(mutex_);
    forgotten_ = later.forgotten;
    while (!entries_.empty() && entries_.front().stamp <= forgotten_)
      entries_.pop_front();
    entries_.insert(entries_.end(), later.entries.begin(), later.entries.end());
    last_stamp_ = entries_.empty() ? forgotten_ : entries_.back().stamp;
  }

  int64_t last_stamp() const { return last_stamp_; }

  void Record(Keys keys) {
    constexpr size_t kMostEntries = 1 << 18;
    if (keys.empty()) return;
    absl::MutexLock lock(mutex_);
    const int64_t stamp = std::max(std::min(last_stamp(), INT64_MAX - 1) + 1,
                                   absl::GetCurrentTimeNanos());
    if (keys.size() > kMostEntries) {
      last_stamp_ = forgotten_ = stamp;
      entries_.clear();
      return;
    }
    for (; entries_.size() + keys.size() > kMostEntries; entries_.pop_front())
      forgotten_ = entries_.front().stamp;
    for (Key key : keys) entries_.push_back({stamp, Fingerprint(key)});
    last_stamp_ = stamp;
  }

  // Drops each gradient's terms for the keys removed since its forward pass. If
  // the log does not reach back that far, also for all keys without a row.
  void DropRemoved(absl::Span<Gradient> gradients, const Rows& rows) const {
    int64_t earliest = last_stamp();
    for (const Gradient& gradient : gradients)
      earliest = std::min(earliest, gradient.origin.last_removal);
    if (earliest == last_stamp()) return;
    absl::MutexLock lock(mutex_);
    const int64_t forgotten = forgotten_;
    absl::flat_hash_map<uint64_t, int64_t> latest;
    for (auto entry = entries_.rbegin();
         entry != entries_.rend() && entry->stamp > earliest; ++entry)
      latest.try_emplace(entry->fingerprint, entry->stamp);

    for (Gradient& gradient : gradients) {
      const int64_t seen = gradient.origin.last_removal;
      if (seen >= last_stamp()) continue;
      gradient.Keep([&](uint64_t fingerprint) {
        if (const auto found = latest.find(fingerprint); found != latest.end())
          return found->second <= seen;
        return seen >= forgotten || rows.FindFingerprint(fingerprint) != kNoRow;
      });
    }
  }

 private:
  mutable absl::Mutex mutex_;
  int64_t forgotten_ ABSL_GUARDED_BY(mutex_) = 0;
  std::deque<Entry> entries_ ABSL_GUARDED_BY(mutex_);
  std::atomic<int64_t> last_stamp_ = 0;
};

}  // namespace carls
