#include "kernels/store/local_store.h"

#include <utility>
#include <variant>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "kernels/base/limits.h"

namespace carls {

LocalStore::LocalStore(TableOptions options, std::shared_ptr<Budget> budget,
                       const RemovalLog::State& removals)
    : given_(options),
      dim_(options.dim),
      options_(std::move(options)),
      rows_(std::make_unique<Rows>(given_)),
      sketch_(given_.min_count > 1 ? std::make_unique<Sketch>() : nullptr),
      magnitudes_(InitialMagnitudes(given_)),
      removals_(removals),
      recency_(given_.max_size),
      share_(std::move(budget), sketch_ ? Sketch::kBytes : 0),
      last_removal_(removals_.last_stamp()) {}

absl::Status LocalStore::Dispatch(calls::Any call, const Threads& threads) {
  return std::visit([&](auto* chosen) { return Do(*chosen, threads); }, call);
}

void LocalStore::Commit(const ChangeSet& changes) {
  observers_.Notify(*rows_, changes);
  // In batches, so that nothing is allocated.
  for (RemovedRow room[1024];
       rows_->size() > options_.max_size.value_or(kMaxRows);) {
    const absl::Span<RemovedRow> oldest = recency_.Surplus(*rows_, room);
    rows_->Remove(oldest);
    evictions_ += oldest.size();
    ChangeSet eviction;
    eviction.removed = oldest;
    observers_.Notify(*rows_, eviction);
  }
}

RemovalLog::State LocalStore::Removals() const {
  absl::ReaderMutexLock lock(mutex_);
  return removals_.state();
}

}  // namespace carls
