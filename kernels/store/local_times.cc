// LocalStore's clock, and its ways to forget.

#include "kernels/store/local_store.h"

#include <cmath>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/base/limits.h"
#include "kernels/base/status.h"

namespace carls {
namespace {

// Calls change(row) for every row.
template <class Change>
ChangeSet RecountAll(Rows& rows, const Change& change) {
  RowId some[1024];
  for (RowId first = 0; first < rows.size(); first += std::size(some)) {
    const auto own = absl::MakeSpan(some).subspan(0, rows.size() - first);
    std::iota(own.begin(), own.end(), first);
    rows.WillChange(own);
    std::for_each(own.begin(), own.end(), change);
  }
  ChangeSet changes;
  changes.all_recounted = true;
  return changes;
}

}  // namespace

absl::Status LocalStore::Do(const calls::LastSeen& call,
                            const Threads& threads) {
  absl::ReaderMutexLock lock(mutex_);
  const Buffer<RowId> found = rows_->Find(call.keys, threads);
  std::transform(found.begin(), found.end(), call.times.begin(),
                 [&](RowId row) {
                   return row == kNoRow ? -1 : int64_t{rows_->last_seen(row)};
                 });
  return absl::OkStatus();
}

absl::Status LocalStore::Do(const calls::SetClock& call, const Threads&) {
  CARLS_RETURN_IF_ERROR(CheckRange("value", call.clock, 0, kMaxClock));
  absl::MutexLock lock(mutex_);
  if (call.clock < clock_) {
    return absl::InvalidArgumentError(absl::StrCat(
        "value is ", call.clock, ", but the clock of table \"", given_.name,
        "\" is at ", *clock_, " and cannot go back."));
  }
  // Until now the rows were dated in steps, which say nothing of this clock.
  const bool is_first = !std::exchange(clock_, call.clock);
  const auto date = [&](RowId row) { rows_->set_last_seen(row, call.clock); };
  Commit(is_first ? RecountAll(*rows_, date) : ChangeSet());
  return absl::OkStatus();
}

absl::Status LocalStore::Do(calls::Prune& call, const Threads&) {
  absl::MutexLock lock(mutex_);
  if (const int64_t now = ProgressNow().Now(); call.seen_before > now + 1) {
    return absl::InvalidArgumentError(absl::StrCat(
        "before is ", call.seen_before, ", but the clock of table \"",
        given_.name, "\" is at ", now, ", so every row would go. ",
        clock_ ? "Give before in the units of set_clock."
               : "Time is counted in steps until set_clock is called."));
  }
  std::vector<RemovedRow> removed;
  std::vector<Key> keys;
  for (RowId row = rows_->size(); row-- > 0;) {
    if (rows_->last_seen(row) >= call.seen_before &&
        (call.min_count <= 0 || rows_->count(row) >= call.min_count))
      continue;
    removed.push_back({row});
    keys.push_back(rows_->key(row));
  }
  RemoveRows(keys, absl::MakeSpan(removed));
  call.removed = removed.size();
  return absl::OkStatus();
}

absl::Status LocalStore::Do(const calls::ScaleCounts& call, const Threads&) {
  if (!(call.factor >= 0 && std::isfinite(call.factor))) {
    return absl::InvalidArgumentError(absl::StrCat(
        "factor is ", call.factor, ", but must be finite and at least 0."));
  }
  absl::MutexLock lock(mutex_);
  ChangeSet changes = RecountAll(*rows_, [&](RowId row) {
    rows_->set_count(row, ScaledCount(rows_->count(row), call.factor));
  });
  if (sketch_) sketch_->Scale(call.factor);
  changes.all_sketched = sketch_ != nullptr;
  Commit(changes);
  return absl::OkStatus();
}

}  // namespace carls
