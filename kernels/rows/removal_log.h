#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "absl/types/span.h"
#include "kernels/model/gradient.h"
#include "kernels/model/keys.h"
#include "kernels/rows/rows.h"

namespace carls {

// The keys that were removed lately, so that a gradient from before a removal
// cannot undo it. Each removal has a stamp above all earlier ones, also after a
// crash has lost some. Not synchronised.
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

  RemovalLog() = default;
  explicit RemovalLog(const State& state)
      : forgotten_(state.forgotten),
        entries_(state.entries.begin(), state.entries.end()) {}

  // With the entries after this stamp alone.
  State Since(int64_t stamp) const;
  // Takes what another log has had since it was as this one is.
  void Extend(const State& later);
  int64_t last_stamp() const {
    return entries_.empty() ? forgotten_ : entries_.back().stamp;
  }

  void Record(Keys keys);

  // Drops each gradient's terms for the keys removed since its forward pass. If
  // the log does not reach back that far, also for all keys without a row.
  void DropRemoved(absl::Span<Gradient> gradients, const Rows& rows) const;

 private:
  int64_t forgotten_ = 0;
  std::deque<Entry> entries_;
};

}  // namespace carls
