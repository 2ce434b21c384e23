// LocalStore's writes of the rows that a caller names.

#include "kernels/store/local_store.h"

#include <functional>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "kernels/base/status.h"
#include "kernels/rows/surplus.h"

namespace carls {

namespace {

// `found` has each key's row, or kNoRow.
void WriteAssignment(const Assignment& assignment,
                     absl::Span<const RowId> found, Rows& rows,
                     const Threads& threads) {
  const size_t dim = rows.dim();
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

absl::Status LocalStore::Do(const calls::Add& call, const Threads& threads) {
  absl::MutexLock lock(mutex_);
  const Surplus surplus = FindSurplus(call.keys, *rows_, options_);
  Growth growth(*rows_, options_, observers_);
  CARLS_ASSIGN_OR_RETURN(
      const Buffer<RowId> found,
      growth.FindOrAdd(call.keys.subspan(surplus.keys), threads));
  growth.InitializeValues(threads);
  evictions_ += surplus.evictions;
  ChangeSet changes;
  changes.created = growth.Keep();
  changes.used = found.span();
  Commit(changes);
  return absl::OkStatus();
}

absl::Status LocalStore::Do(const calls::Assign& call, const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(const Magnitudes magnitudes,
                         CheckAssignment(call.assignment, given_));
  absl::MutexLock lock(mutex_);
  const Surplus surplus = FindSurplus(call.assignment.keys, *rows_, options_);
  const Assignment assignment =
      call.assignment.WithoutFirst(surplus.keys, dim_);
  Growth growth(*rows_, options_, observers_);
  CARLS_ASSIGN_OR_RETURN(const Buffer<RowId> found,
                         growth.FindOrAdd(assignment.keys, threads));
  ChangeSet changes;
  changes.rewritten = {changes.used = found.span()};
  if (!assignment.counts.empty()) changes.recounted = found.span();
  rows_->WillChange(found.span());
  WriteAssignment(assignment, found.span(), *rows_, threads);
  evictions_ += surplus.evictions;
  magnitudes_.Cover(magnitudes);
  for (RowId row :
       found.span().first(assignment.state.empty() ? 0 : found.size())) {
    if (row != kNoRow)
      magnitudes_.Cover(
          {0, 0, rows_->storage().Ratio(row, options_.optimizer)});
  }
  changes.created = growth.Keep();
  Commit(changes);
  return absl::OkStatus();
}

absl::Status LocalStore::Do(const calls::Remove& call, const Threads& threads) {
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
  return absl::OkStatus();
}

void LocalStore::RemoveRows(Keys keys, absl::Span<RemovedRow> rows) {
  removals_.Record(keys);
  last_removal_ = removals_.last_stamp();
  rows_->Remove(rows);
  ChangeSet changes;
  changes.removed = rows;
  Commit(changes);
}

}  // namespace carls
