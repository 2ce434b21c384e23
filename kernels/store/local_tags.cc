// LocalStore's tags.

#include "kernels/store/local_store.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "kernels/base/status.h"
#include "kernels/rows/surplus.h"

namespace carls {

absl::Status LocalStore::Do(calls::ListTags& call, const Threads& threads) {
  absl::ReaderMutexLock lock(mutex_);
  const TagIndex& index = rows_->tags();
  const Buffer<RowId> found = rows_->Find(call.keys, threads);
  double bytes = 0;
  for (RowId row : found) {
    for (const TagIndex::Link& link : index.LinksOf(row))
      bytes += 3 * (sizeof(Key) + index.name(link.tag).size());
  }
  CARLS_RETURN_IF_ERROR(CheckMemory(bytes, "Listing these tags"));
  std::vector<Key> names;
  call.starts = {0};
  for (RowId row : found) {
    for (const TagIndex::Link& link : index.LinksOf(row))
      names.push_back(index.name(link.tag));
    std::sort(names.begin() + call.starts.back(), names.end());
    call.starts.push_back(names.size());
  }
  call.tags = OwnedKeys(names);
  return absl::OkStatus();
}

absl::Status LocalStore::Do(calls::Tag& call, const Threads& threads) {
  const double links = 1.0 * call.tags.keys.size() *
                       (call.tags.size() == 1 ? call.keys.size() : 1);
  CARLS_RETURN_IF_ERROR(
      CheckGrowth(TagIndex::kLinkBytes * links +
                      TagIndex::kTagBytes * call.tags.keys.size(),
                  "Adding these tags"));
  absl::MutexLock lock(mutex_);
  std::vector<Key> own(call.keys.begin(), call.keys.end());
  for (size_t i = 0; options_.shard.count > 1 && i < own.size(); ++i) {
    if (!options_.shard.Holds(Fingerprint(own[i])))
      own[i] = options_.padding_key;
  }
  const Surplus surplus = FindSurplus(own, *rows_, options_);
  Growth growth(*rows_, options_, observers_);
  CARLS_ASSIGN_OR_RETURN(
      const Buffer<RowId> used,
      growth.FindOrAdd(Keys(own).subspan(surplus.keys), threads));
  growth.InitializeValues(threads);
  // A key of the surplus may come again later, and so have a row.
  Buffer<RowId> all;
  const absl::Span<const RowId> found =
      surplus.keys == 0 ? used.span()
                        : (all = rows_->Find(own, threads)).span();

  rows_->WillChange(found);
  TagIndex& index = rows_->tags();
  std::vector<std::pair<RowId, TagId>> added;
  added.reserve(links);
  absl::Cleanup undo = [&] {
    for (const auto& [row, tag] : added) index.Drop(row, tag);
  };
  for (size_t i = 0; i < found.size(); ++i) {
    for (Key name : found[i] == kNoRow ? Keys() : call.tags[i]) {
      const TagId tag = name.empty() ? kNoTag : index.Add(found[i], name);
      if (tag != kNoTag) added.emplace_back(found[i], tag);
    }
  }
  CARLS_RETURN_IF_ERROR(observers_.Prepare(*rows_));
  std::move(undo).Cancel();
  ChangeSet changes;
  changes.created = growth.Keep();
  changes.used = used.span();
  changes.retagged = found;
  evictions_ += surplus.evictions;
  Commit(changes);
  return absl::OkStatus();
}

absl::Status LocalStore::Do(const calls::Untag& call, const Threads& threads) {
  absl::MutexLock lock(mutex_);
  TagIndex& index = rows_->tags();
  const Buffer<RowId> found = rows_->Find(call.keys, threads);
  rows_->WillChange(found.span());
  for (size_t i = 0; i < found.size(); ++i) {
    if (!call.tags) index.Clear(found[i]);
    for (Key name : call.tags ? (*call.tags)[i] : Keys())
      index.Drop(found[i], index.Find(name));
  }
  ChangeSet changes;
  changes.retagged = found.span();
  Commit(changes);
  return absl::OkStatus();
}

}  // namespace carls
