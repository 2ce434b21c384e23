// LocalStore's reads.

#include "kernels/store/local_store.h"

#include "absl/status/status.h"
#include "kernels/base/status.h"

namespace carls {

absl::Status LocalStore::Do(calls::Describe& call, const Threads&) {
  absl::ReaderMutexLock lock(mutex_);
  call.stats = {rows_->size(),
                step_,
                options_.seed,
                rows_->bytes() + SketchBytes(),
                options_.optimizer.learning_rate,
                admissions_,
                evictions_,
                index_.bytes(),
                index_.recall(),
                ProgressNow().Now(),
                turned_away_};
  return absl::OkStatus();
}

Buffer<RowId> LocalStore::FindAndRead(Keys keys, Unknown unknown, float* values,
                                      const Threads& threads) const {
  Buffer<RowId> found(keys.size());
  threads.For(keys.size(), Grain(dim_), [&](size_t begin, size_t end) {
    rows_->Find(
        keys.subspan(begin, end - begin),
        [&](RowId row) { rows_->storage().Prefetch(row); },
        [&](size_t i, RowId row) {
          found[i += begin] = row;
          Read(keys[i], row, unknown, values + i * dim_);
        });
  });
  return found;
}

absl::Status LocalStore::Do(const calls::Lookup& call, const Threads& threads) {
  absl::ReaderMutexLock lock(mutex_);
  FindAndRead(call.keys, call.unknown, call.values.data(), threads);
  size_t place = call.keys.size();
  for (RowId row : rows_->Find(call.refs, threads))
    Read(options_.padding_key, row, call.unknown, &call.values[place++ * dim_]);
  return absl::OkStatus();
}

absl::Status LocalStore::Do(const calls::Counts& call, const Threads& threads) {
  absl::ReaderMutexLock lock(mutex_);
  const Buffer<RowId> found = rows_->Find(call.keys, threads);
  std::transform(found.begin(), found.end(), call.counts.begin(),
                 [&](RowId row) {
                   return row == kNoRow ? call.kNoRowCount : rows_->count(row);
                 });
  return absl::OkStatus();
}

absl::Status LocalStore::Do(const calls::Slots& call, const Threads& threads) {
  absl::ReaderMutexLock lock(mutex_);
  const size_t width = rows_->state_floats();
  const Buffer<RowId> found = rows_->Find(call.keys, threads);
  for (size_t i = 0; i < found.size(); ++i) {
    float* out = call.state.data() + i * width;
    if (found[i] != kNoRow) {
      rows_->storage().Read(RowStorage::kState, found[i], out);
    } else if (call.keys[i] == options_.padding_key) {
      std::fill_n(out, width, 0.0f);
    } else {
      options_.optimizer.FillInitialState(dim_, out);
    }
  }
  return absl::OkStatus();
}

absl::Status LocalStore::Do(calls::Export& call, const Threads& threads) {
  std::optional<SharedLock> lock(std::in_place, mutex_);
  const Instant now(rows_, mutex_);
  lock.reset();
  CARLS_ASSIGN_OR_RETURN(float* values, call.allocate(now.size()));
  threads.For(now.size(), Grain(dim_), [&](size_t begin, size_t end) {
    const Instant::Reader reader(now);
    for (size_t row = begin; row < end; ++row) {
      call.keys(row, now.key(row));
      reader.Read(row, values + row * dim_);
    }
  });
  return absl::OkStatus();
}

}  // namespace carls
