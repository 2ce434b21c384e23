// LocalStore's writes of the rows that a caller names.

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

}  // namespace carls
