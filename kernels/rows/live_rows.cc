#include "kernels/rows/live_rows.h"

namespace carls {
namespace {

// Appending rows maps their memory, so a huge write is checked before that.
void CheckBeforeMapping(Keys keys, absl::Span<const RowId> found,
                        size_t missing, const TableOptions& options) {
  constexpr double kHuge = 256 << 20;
  const double row_bytes = options.RowBytes();
  if (missing * row_bytes < kHuge ||
      Succeeds([&] { CheckGrowth(missing * row_bytes, ""); }))
    return;
  // They may be a few keys, many times.
  std::vector<uint64_t> fingerprints;
  fingerprints.reserve(missing);
  for (size_t i = 0; i < keys.size(); ++i) {
    if (found[i] == kNoRow && keys[i] != options.padding_key)
      fingerprints.push_back(Fingerprint(keys[i]));
  }
  std::sort(fingerprints.begin(), fingerprints.end());
  const size_t added = std::unique(fingerprints.begin(), fingerprints.end()) -
                       fingerprints.begin();
  CheckGrowth(added * row_bytes, absl::StrCat("Adding ", added, " rows"));
}

}  // namespace

LiveRows::LiveRows(const TableOptions& options, Progress& progress,
                   std::shared_ptr<Budget> budget,
                   std::vector<RowObserver*> observers)
    : options_(options),
      progress_(progress),
      rows_(std::make_shared<Rows>(options)),
      recency_(options.max_size),
      // A replica takes all tables' changes or none, so ApplyChanges refuses.
      share_(std::move(budget), !options.skips_saved_state),
      observers_(std::move(observers)) {
  // The budget is last, since it alone keeps what it has prepared.
  observers_.insert(observers_.end(), {&recency_, &share_});
}

void LiveRows::ReadUnknown(Key key, Unknown unknown, bool biased,
                           float* values) const {
  if (biased && options_.bias) values[options_.dim] = 0;
  const absl::Span<float> row(values, options_.dim);
  if (key == options_.padding_key)
    return std::fill(row.begin(), row.end(), 0.0f);
  if (unknown == Unknown::kMean) ++misses_.unknown_keys;
  if (unknown == Unknown::kNaN) return std::fill(row.begin(), row.end(), NAN);
  unknown == Unknown::kInitialValue
      ? options_.initializer.Fill(progress_.seed, Fingerprint(key), row)
      : options_.initializer.FillWithMean(row);
  simd::Round(options_.value_type, values, options_.dim);
}

Buffer<RowId> LiveRows::FindAndRead(Keys keys, Unknown unknown, bool biased,
                                    float* values,
                                    const Threads& threads) const {
  const size_t dim = options_.width(biased);
  Buffer<RowId> found(keys.size());
  // A result that no cache would keep need not be read before it is written.
  const bool streams = keys.size() * dim * sizeof(float) >= 8 << 20;
  threads.For(keys.size(), Grain(dim), [&](size_t begin, size_t end) {
    const auto own = found.span().subspan(begin, end - begin);
    size_t missing =
        rows_->FindInto(keys.subspan(begin, own.size()), own.data());
    if (missing < own.size()) {
      const Buffer<const void*> stored(own.size());
      rows_->storage().Locate(own, stored.data());
      simd::WidenRows({options_.value_type, dim, stored.data()}, own.size(),
                      values + begin * dim, streams);
    }
    for (size_t i = begin; missing > 0; missing -= found[i++] == kNoRow) {
      if (found[i] == kNoRow)
        ReadUnknown(keys[i], unknown, biased, values + i * dim);
    }
  });
  return found;
}

Buffer<RowId> Edit::FindOrAdd(Keys keys, const Threads& threads,
                              const KnownRows& known) {
  Rows& rows = *live_.rows_;
  const TableOptions& options = live_.options_;
  Buffer<RowId> found = rows.Find(keys, known, threads);
  const size_t before = rows.size();
  // A record and a place in the index, and a copy of a key that is long.
  double key_bytes = 0;
  size_t missing = 0;
  for (size_t i = 0, left = std::count(found.begin(), found.end(), kNoRow);
       left > 0; left -= found[i++] == kNoRow) {
    if (found[i] != kNoRow || keys[i] == options.padding_key) continue;
    key_bytes += Rows::kRowOverhead + keys[i].size();
    ++missing;
  }
  if (closed_) {
    turned_away_ += missing;
    return found;
  }
  CheckGrowth(key_bytes, "Adding these keys");
  CheckBeforeMapping(keys, found, missing, options);
  if (missing > 0) rows.AppendMissing(keys, options.padding_key, found.data());
  // The new rows' values and state are untouched yet, and cost nothing so far.
  const size_t added = rows.size() - kept_;
  Prepare(rows);
  CheckGrowth(1.0 * added * options.RowBytes(),
              absl::StrCat("Adding ", added, " rows"));
  threads.For(rows.size() - before, Grain(rows.state_floats()),
              [&](size_t begin, size_t end) {
                for (size_t row = before + begin; row < before + end; ++row) {
                  rows.storage().ResetState(row, options.optimizer);
                  if (options.bias)
                    rows.storage().Write(RowStorage::kValues, row, {0.0f},
                                         options.dim);
                }
              });
  return found;
}

void Edit::InitializeValues(const Threads& threads) {
  Rows& rows = *live_.rows_;
  const auto initialize = [&](size_t begin, size_t end) {
    const Buffer<float> values(rows.dim());
    for (size_t row = kept_ + begin; row < kept_ + end; ++row) {
      live_.options_.initializer.Fill(live_.progress_.seed,
                                      rows.fingerprint(row), values.span());
      rows.storage().Write(RowStorage::kValues, row, values);
    }
  };
  threads.For(rows.size() - kept_, Grain(8 * rows.dim()), initialize);
}

void Edit::Close() {
  closed_ = true;
  if (published_) return;
  while (live_->size() > kept_) {
    RemovedRow last = {live_->size() - 1};
    live_.rows_->Remove({&last, 1});
  }
  Notify({});
}

void Edit::Prepare(const Rows& rows) {
  for (RowObserver* observer : live_.observers_) observer->Prepare(rows);
}

void Edit::PrepareSize(RowId size) {
  live_.share_.Resize(live_->bytes(size));
  live_.recency_.Reserve(size);
}

void Edit::Commit(absl::FunctionRef<void(Rows&)> write) {
  Rows& rows = *live_.rows_;
  changes.created = rows.size() - kept_;
  changes.ForChanged(rows.size(), [&](auto list) { rows.WillChange(list); });
  write(rows);
  rows.Date(changes.used, live_.progress_.Now());
  Publish();
}

void Edit::Replace(std::shared_ptr<Rows>& rows) {
  live_.rows_.swap(rows);
  changes.replaced = true;
  Publish();
}

void Edit::Publish() {
  published_ = true;
  Notify(changes);
  // In batches, so that nothing is allocated.
  for (RemovedRow room[1024];
       live_->size() > live_.options_.max_size.value_or(kMaxRows);) {
    const absl::Span<RemovedRow> oldest = live_.recency_.Surplus(*live_, room);
    live_.rows_->Remove(oldest);
    live_.progress_.evictions += oldest.size();
    ChangeSet eviction;
    eviction.removed = oldest;
    Notify(eviction);
  }
}

void Edit::Notify(const ChangeSet& news) {
  for (RowObserver* observer : live_.observers_)
    observer->Observe(*live_, news);
  if (!live_.rows_->ShrinkIfSparse()) return;
  ChangeSet shrink;
  shrink.shrunk = true;
  Notify(shrink);
  ReleaseFreedMemory();
}

}  // namespace carls
