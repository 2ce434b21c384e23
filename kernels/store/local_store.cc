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
      rows_(std::make_shared<Rows>(given_)),
      sketch_(Sketch::For(given_)),
      magnitudes_(InitialMagnitudes(given_)),
      removals_(removals),
      recency_(given_.max_size),
      lineage_(Sketch::LinesOf(given_)),
      share_(std::move(budget)),
      last_removal_(removals_.last_stamp()) {}

absl::Status LocalStore::Dispatch(calls::Any call, const Threads& threads) {
  return std::visit([&](auto* chosen) { return Do(*chosen, threads); }, call);
}

void LocalStore::Commit(const ChangeSet& changes) {
  if (!changes.replaced) {
    rows_->WillChange(changes.used);
    rows_->Date(changes.used, ProgressNow().Now());
  }
  share_.set_other_bytes(SketchBytes());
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

Progress LocalStore::ProgressNow() const {
  return {options_.seed,
          training_draws_,
          inference_draws_,
          step_,
          options_.optimizer.learning_rate,
          admissions_,
          evictions_,
          clock_,
          cosine_};
}

RemovalLog::State LocalStore::RemovalsSince(int64_t stamp) const {
  absl::ReaderMutexLock lock(mutex_);
  return removals_.Since(stamp);
}

void LocalStore::ReplayRemovals(const RemovalLog::State& later) {
  absl::MutexLock lock(mutex_);
  removals_.Extend(later);
  last_removal_ = removals_.last_stamp();
}

}  // namespace carls
