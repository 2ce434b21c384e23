// LocalStore's clock, and its ways to forget.

#include "kernels/store/local_store.h"

namespace carls {

void LocalStore::Do(const calls::LastSeen& call, const Threads& threads) {
  absl::ReaderMutexLock lock(mutex_);
  int64_t* out = call.times.data();
  for (RowId row : rows_->Find(call.keys, threads))
    *out++ = row == kNoRow ? -1 : int64_t{rows_->last_seen(row)};
}

void LocalStore::Do(const calls::SetClock& call, const Threads&) {
  CheckRange("value", call.clock, 0, kMaxClock);
  absl::MutexLock lock(mutex_);
  if (call.clock < progress_.clock) {
    Refuse("value is ", call.clock, ", but the clock of table \"",
           options_.name, "\" is at ", *progress_.clock,
           " and cannot go back.");
  }
  if (std::exchange(progress_.clock, call.clock)) return;
  // Until now the rows were dated in steps, which say nothing of this clock.
  Edit edit(rows_);
  edit.changes.all_recounted = true;
  edit.Commit([&](Rows& rows) {
    for (RowId row = 0; row < rows.size(); ++row)
      rows.set_last_seen(row, call.clock);
  });
}

void LocalStore::Do(calls::Prune& call, const Threads&) {
  absl::MutexLock lock(mutex_);
  if (const int64_t now = progress_.Now(); call.seen_before > now + 1) {
    Refuse("before is ", call.seen_before, ", but the clock of table \"",
           options_.name, "\" is at ", now, ", so every row would go. ",
           progress_.clock
               ? "Give before in the units of set_clock."
               : "Time is counted in steps until set_clock is called.");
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
  call.removed = removed.size();
  RemoveRows(keys, absl::MakeSpan(removed));
}

void LocalStore::Do(const calls::ScaleCounts& call, const Threads&) {
  if (!(call.factor >= 0 && std::isfinite(call.factor)))
    Refuse("factor is ", call.factor, ", but must be finite and at least 0.");
  absl::MutexLock lock(mutex_);
  Edit edit(rows_);
  edit.changes.all_recounted = edit.changes.all_sketched = true;
  edit.Commit([&](Rows& rows) {
    for (RowId row = 0; row < rows.size(); ++row)
      rows.set_count(row, ScaledCount(rows.count(row), call.factor));
    rows.sketch().Scale(call.factor);
  });
}

}  // namespace carls
