// LocalStore's reads.

#include "kernels/store/local_store.h"

#include "absl/container/node_hash_set.h"

namespace carls {

void LocalStore::Do(calls::Describe& call, const Threads&) {
  absl::ReaderMutexLock lock(mutex_);
  const Pager* pager = rows_->storage().pager();
  call.stats = {rows_->size(),
                progress_.step,
                progress_.seed,
                rows_->bytes() + (pager ? pager->cached_bytes() : 0),
                progress_.learning_rate,
                progress_.admissions,
                progress_.evictions,
                index_.bytes(),
                index_.recall(),
                progress_.Now(),
                turned_away_};
}

void LocalStore::Do(const calls::Lookup& call, const Threads& threads) {
  absl::ReaderMutexLock lock(mutex_);
  rows_.FindAndRead(call.keys, call.unknown, call.biased, call.values.data(),
                    threads);
  size_t place = call.keys.size();
  for (RowId row : rows_->Find(call.refs, threads))
    rows_.Read(options_.padding_key, row, call.unknown, call.biased,
               &call.values[place++ * options_.width(call.biased)]);
}

void LocalStore::Do(const calls::Counts& call, const Threads& threads) {
  absl::ReaderMutexLock lock(mutex_);
  int64_t* out = call.counts.data();
  for (RowId row : rows_->Find(call.keys, threads))
    *out++ = row == kNoRow ? call.kNoRowCount : rows_->count(row);
}

void LocalStore::Do(const calls::Slots& call, const Threads& threads) {
  absl::ReaderMutexLock lock(mutex_);
  const size_t width = options_.optimizer.StateFloats(dim_);
  const Buffer<RowId> found = rows_->Find(call.keys, threads);
  for (size_t i = 0; i < found.size(); ++i) {
    float* out = call.state.data() + i * width;
    if (found[i] != kNoRow) {
      simd::Widen(ValueType::kFloat32,
                  rows_->storage().Stored(found[i], RowStorage::kState), width,
                  out);
    } else if (call.keys[i] == options_.padding_key) {
      std::fill_n(out, width, 0.0f);
    } else {
      options_.optimizer.FillInitialState(dim_, out);
    }
  }
}

void LocalStore::Do(calls::Export& call, const Threads& threads) {
  std::optional<SharedLock> lock(std::in_place, mutex_);
  const Instant now(rows_, mutex_);
  call.cosine = progress_.cosine;
  call.temperature = progress_.temperature;
  std::vector<RowId> top;
  if (call.most > 0) {
    const size_t most = call.most;
    top = popularity_.Top({now, options_.key_type, most, false},
                          Filter(now, {}, nullptr, {}), most);
  }
  lock.reset();
  const size_t count = call.most > 0 ? top.size() : now.size();
  const auto row_at = [&](size_t i) -> RowId {
    return call.most > 0 ? top[i] : i;
  };
  if (options_.disk)
    options_.disk->CheckFits("An export of a table's rows",
                             4.0 * width_ * count);
  float* values = call.allocate(count);
  call.counts.resize(call.with_counts ? count : 0);
  threads.For(count, Grain(dim_), [&](size_t begin, size_t end) {
    std::vector<RowId> rows = now.Stretch(begin, end - begin);
    absl::c_transform(rows, rows.begin(), row_at);
    const Instant::Reader reader(now, rows, Access::kScan);
    for (size_t i = begin; i < end; ++i) {
      call.keys(i, now.key(row_at(i)));
      reader.Read(row_at(i), values + i * options_.width(call.with_counts),
                  call.with_counts);
      if (call.with_counts) call.counts[i] = now.count(row_at(i));
    }
  });
  if (!call.with_tags) return;
  // A copy of each, since a tag's name may lapse meanwhile.
  absl::node_hash_set<std::string> names;
  std::vector<Key> tags;
  call.tag_starts = {0};
  now.ForTags(count, row_at, [&](size_t, Keys own) {
    for (Key name : own) tags.push_back(*names.emplace(name).first);
    std::sort(tags.end() - own.size(), tags.end());
    call.tag_starts.push_back(tags.size());
  });
  call.tags = OwnedKeys(tags);
}

}  // namespace carls
