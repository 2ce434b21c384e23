// What LocalStore does for replicas alone.

#include "kernels/store/local_store.h"

namespace carls {

void LocalStore::BorrowTags(const LocalStore& other) {
  absl::ReleasableMutexLock reading(other.mutex_);
  std::shared_ptr<const Rows> tags = other.rows_;
  reading.Release();
  absl::MutexLock lock(mutex_);  // The old ones are freed once it is.
  outside_tags_.swap(tags);
}

void LocalStore::Merge(const ByteSource& source, LoadedTable& changes,
                       Shard shard, const Threads& threads) {
  absl::ReleasableMutexLock lock(mutex_);
  if (shard.count > 1) {
    MergeShard(source, changes, shard, threads);
  } else if (changes.base && !lineage_.IsAt(changes.base->mark, *rows_)) {
    FailNotAtBase(source);
  } else {
    Adopt(source, changes, false, threads);
  }
  lock.Release();
  if (options_.disk) AfterCall(true);
}

// The changes go by the shard's row numbers, and are made here by keys.
void LocalStore::MergeShard(const ByteSource& source, LoadedTable& loaded,
                            Shard shard, const Threads& threads) {
  Rows& changed = *loaded.rows;
  loaded.claim.reset();
  shard_rows_share_.Resize(sizeof(uint64_t) * rows_->size());
  if (shard_rows_.empty()) {  // A restore keeps the order of each shard's rows.
    shard_rows_.resize(shard.count);
    for (RowId row = 0; row < rows_->size(); ++row) {
      const uint64_t fingerprint = rows_->fingerprint(row);
      shard_rows_[Shard::Of(fingerprint, shard.count)].push_back(fingerprint);
    }
  }
  std::vector<uint64_t>& own = shard_rows_.at(shard.index);
  const size_t before = own.size();
  const size_t size = loaded.base ? loaded.base->rows_after : 0;
  const auto is_outside = [&](size_t place) { return place >= size; };
  if (!loaded.base || size > before + changed.size() ||
      std::any_of(loaded.places.begin(), loaded.places.end(), is_outside))
    source.Reject("its changes do not fit the version before");

  std::vector<RemovedRow> removed;
  const auto vacate = [&](size_t place) {
    if (place >= before || changed.FindFingerprint(own[place]) != kNoRow)
      return;
    const RowId row = rows_->FindFingerprint(std::exchange(own[place], 0));
    if (row != kNoRow) removed.push_back({row});
  };
  std::for_each(loaded.places.begin(), loaded.places.end(), vacate);
  for (size_t place = size; place < before; ++place) vacate(place);
  std::sort(removed.begin(), removed.end(),
            [](RemovedRow a, RemovedRow b) { return a.row > b.row; });
  RemoveRows({}, absl::MakeSpan(removed));
  own.resize(size);

  std::vector<Key> keys;
  for (RowId i = 0; i < changed.size(); ++i) {
    keys.push_back(changed.key(i));
    own[loaded.places[i]] = changed.fingerprint(i);
  }
  Edit edit(rows_);
  const auto whole = edit.FindOrAdd(keys, threads);
  std::vector<RowId> all(whole.begin(), whole.end());
  for (const NotedRow& noted : loaded.notes) {
    all.push_back(is_outside(noted.row)
                      ? kNoRow
                      : rows_->FindFingerprint(own[noted.row]));
    if (all.back() == kNoRow) source.Reject("it names an unknown row");
  }
  edit.changes.rewritten = {whole};
  edit.changes.recounted = edit.changes.retagged = all;
  edit.Commit([&](Rows& rows) {
    for (size_t i = 0; i < all.size(); ++i) {
      const bool is_whole = i < whole.size();
      if (is_whole) rows.storage().Move(changed.storage(), i, all[i]);
      const NotedRow facts =
          is_whole ? NotedRow{0, changed.last_seen(i), changed.count(i)}
                   : loaded.notes[i - whole.size()];
      rows.set_count(all[i], facts.count);
      rows.set_last_seen(all[i], facts.last_seen);
      rows.tags().Clear(all[i]);
      for (const TagIndex::Link& link : changed.tags().LinksOf(i))
        rows.tags().Add(all[i], changed.tags().name(link.tag));
    }
    magnitudes_.Cover(loaded.magnitudes);
    TakeProgress(loaded.progress, false);
  });
}

}  // namespace carls
