// LocalStore's tags.

#include "kernels/store/local_store.h"

#include "absl/cleanup/cleanup.h"

namespace carls {

void LocalStore::Do(calls::ListTags& call, const Threads& threads) {
  absl::ReaderMutexLock lock(mutex_);
  const TagIndex& index = rows_->tags();
  const Buffer<RowId> found = rows_->Find(call.keys, threads);
  double bytes = 0;
  for (RowId row : found) {
    for (const TagIndex::Link& link : index.LinksOf(row))
      bytes += 3 * (sizeof(Key) + index.name(link.tag).size());
  }
  CheckMemory(bytes, "Listing these tags");
  std::vector<Key> names;
  call.starts = {0};
  for (RowId row : found) {
    index.AppendNames(row, names);
    if (outside_tags_ && row != kNoRow)
      outside_tags_->tags().AppendNames(
          outside_tags_->FindFingerprint(rows_->ref(row).fingerprint), names);
    const auto own = names.begin() + call.starts.back();
    std::sort(own, names.end());
    names.erase(std::unique(own, names.end()), names.end());
    call.starts.push_back(names.size());
  }
  call.tags = OwnedKeys(names);
}

void LocalStore::Do(calls::Tag& call, const Threads& threads) {
  const double links = 1.0 * call.tags.keys.size() *
                       (call.tags.size() == 1 ? call.keys.size() : 1);
  CheckGrowth(TagIndex::kLinkBytes * links +
                  TagIndex::kTagBytes * call.tags.keys.size(),
              "Adding these tags");
  absl::MutexLock lock(mutex_);
  const Buffer<RowId> found = rows_->Find(call.keys, threads);
  call.skipped = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    call.skipped += found[i] == kNoRow &&
                    call.keys[i] != options_.padding_key &&
                    options_.shard.Holds(Fingerprint(call.keys[i]));
  }
  Edit edit(rows_);
  edit.changes.retagged = found;
  edit.Commit([&](Rows& rows) {
    TagIndex& index = rows.tags();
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
    edit.Prepare(rows);
    std::move(undo).Cancel();
  });
}

void LocalStore::Do(const calls::Untag& call, const Threads& threads) {
  absl::MutexLock lock(mutex_);
  const Buffer<RowId> found = rows_->Find(call.keys, threads);
  Edit edit(rows_);
  edit.changes.retagged = found;
  edit.Commit([&](Rows& rows) {
    for (size_t i = 0; i < found.size(); ++i) {
      if (!call.tags) rows.tags().Clear(found[i]);
      for (Key name : call.tags ? (*call.tags)[i] : Keys())
        rows.tags().Drop(found[i], rows.tags().Find(name));
    }
  });
}

}  // namespace carls
