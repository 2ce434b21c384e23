// LocalStore's writes of named rows, its clock, and its ways to forget.

#include "kernels/store/local_store.h"

#include "absl/container/flat_hash_set.h"

namespace carls {
namespace {

// The keys at the start of a write that its later keys would evict under
// max_size. Leaving them out gives the same table, and makes no rows for them.
struct Surplus {
  size_t keys = 0;
  // How many rows they would have had and lost.
  int64_t evictions = 0;
};

Surplus FindSurplus(Keys keys, const Rows& rows, const TableOptions& options) {
  const size_t max_size = options.max_size.value_or(kMaxRows);
  Surplus surplus;
  if (keys.size() <= max_size) return surplus;
  absl::flat_hash_set<uint64_t> seen;
  for (size_t i = keys.size(); i-- > 0;) {
    if (keys[i] == options.padding_key) continue;
    const uint64_t fingerprint = Fingerprint(keys[i]);
    if (!seen.insert(fingerprint).second || seen.size() <= max_size) continue;
    if (surplus.keys == 0) surplus.keys = i + 1;
    // One that has a row is counted when that row goes.
    surplus.evictions += rows.FindFingerprint(fingerprint) == kNoRow;
  }
  return surplus;
}

// `found` has each key's row, or kNoRow.
void WriteAssignment(const Assignment& assignment,
                     absl::Span<const RowId> found, Rows& rows,
                     const Threads& threads) {
  const size_t dim = rows.dim() + assignment.biased;
  const size_t width = assignment.state_width();
  // A row belongs to one task, which goes in order.
  const size_t tasks =
      std::min(threads.count(), CeilDiv(found.size(), Grain(dim)));
  threads.For(tasks, 1, [&](size_t task, size_t) {
    for (size_t i = 0; i < found.size(); ++i) {
      const RowId row = found[i];
      if (row == kNoRow || row / 256 % tasks != task) continue;
      rows.storage().Write(RowStorage::kValues, row,
                           assignment.values.subspan(i * dim, dim));
      rows.storage().Write(RowStorage::kState, row,
                           assignment.state.subspan(i * width, width),
                           assignment.first_state);
      if (!assignment.counts.empty()) rows.set_count(row, assignment.counts[i]);
    }
  });
}

}  // namespace

void LocalStore::Do(const calls::Add& call, const Threads& threads) {
  absl::MutexLock lock(mutex_);
  const Surplus surplus = FindSurplus(call.keys, *rows_, options_);
  Edit edit(rows_);
  const Buffer<RowId> found =
      edit.FindOrAdd(call.keys.subspan(surplus.keys), threads);
  edit.InitializeValues(threads);
  edit.changes.used = found;
  edit.Commit([&](Rows&) { progress_.evictions += surplus.evictions; });
}

void LocalStore::Do(const calls::Assign& call, const Threads& threads) {
  const Magnitudes magnitudes = CheckAssignment(call.assignment, options_);
  absl::MutexLock lock(mutex_);
  const Surplus surplus = FindSurplus(call.assignment.keys, *rows_, options_);
  const Assignment assignment =
      call.assignment.WithoutFirst(surplus.keys, dim_);
  Edit edit(rows_);
  const Buffer<RowId> found = edit.FindOrAdd(assignment.keys, threads);
  rows_->storage().Fetch(found.span(), Access::kWrite);
  edit.changes.rewritten = {edit.changes.used = found};
  if (!assignment.counts.empty()) edit.changes.recounted = found;
  edit.Commit([&](Rows& rows) {
    WriteAssignment(assignment, found, rows, threads);
    progress_.evictions += surplus.evictions;
    magnitudes_.Cover(magnitudes);
    for (size_t i = 0; i < found.size() && !assignment.state.empty(); ++i) {
      if (found[i] != kNoRow)
        magnitudes_.Cover(
            {0, 0, rows.storage().Ratio(found[i], options_.optimizer)});
    }
  });
}

void LocalStore::Do(const calls::Remove& call, const Threads& threads) {
  absl::MutexLock lock(mutex_);
  const Buffer<RowId> found = rows_->Find(call.keys, threads);
  // From the back, so that no row moves only to be removed.
  std::sort(found.begin(), found.end(), std::greater<>());
  std::vector<RemovedRow> removed;
  for (RowId row : found) {
    if (row != kNoRow && (removed.empty() || removed.back().row != row))
      removed.push_back({row});
  }
  RemoveRows(call.keys, absl::MakeSpan(removed));
}

void LocalStore::RemoveRows(Keys keys, absl::Span<RemovedRow> removed) {
  Edit edit(rows_);
  edit.changes.removed = removed;
  edit.Commit([&](Rows& rows) {
    removals_.Record(keys);
    rows.Remove(removed);
  });
}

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
