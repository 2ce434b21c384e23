// LocalStore's reads, writes, saves and searches.

#include "kernels/table/local_store.h"

#include <algorithm>
#include <iterator>
#include <utility>
#include <vector>

#include "kernels/simd/prefetch.h"
#include "kernels/table/assignment.h"
#include "kernels/table/search.h"
#include "kernels/table/softmax_sample.h"
#include "kernels/table/status.h"
#include "kernels/table/surplus.h"
#include "kernels/table/table_reader.h"
#include "kernels/table/table_writer.h"

namespace carls {

LocalStore::LocalStore(TableOptions options, std::shared_ptr<Budget> budget,
                       const RemovalLog::State& removals)
    : given_(options),
      dim_(options.dim),
      options_(std::move(options)),
      rows_(std::make_unique<Rows>(given_)),
      sketch_(given_.min_count > 1 ? std::make_unique<Sketch>() : nullptr),
      share_(std::move(budget), sketch_ ? Sketch::kBytes : 0),
      magnitudes_(InitialMagnitudes(given_)),
      coded_(dim_),
      removals_(removals),
      last_removal_(removals_.last_stamp()) {}

absl::StatusOr<Stats> LocalStore::GetStats(const Threads&) {
  absl::ReaderMutexLock lock(mutex_);
  return Stats{rows_->size(),
               step_,
               options_.seed,
               rows_->bytes() + share_.fixed_bytes(),
               options_.optimizer.learning_rate,
               admissions_,
               evictions_};
}

Buffer<RowId> LocalStore::FindAndRead(Keys keys, Unknown unknown, float* values,
                                      const Threads& threads) const {
  Buffer<RowId> found(keys.size());
  threads.For(keys.size(), Grain(dim_), [&](size_t begin, size_t end) {
    rows_->Find(
        keys.subspan(begin, end - begin),
        [&](RowId row) __attribute__((always_inline)) {
          simd::PrefetchRow(rows_->values(row), dim_);
        },
        [&](size_t i, RowId row) {
          found[i += begin] = row;
          Read(keys[i], row, unknown, values + i * dim_);
        });
  });
  return found;
}

absl::Status LocalStore::Lookup(Keys keys, Unknown unknown,
                                absl::Span<float> values,
                                const Threads& threads) {
  absl::ReaderMutexLock lock(mutex_);
  FindAndRead(keys, unknown, values.data(), threads);
  return absl::OkStatus();
}

absl::Status LocalStore::LookupRefs(absl::Span<const RowRef> refs,
                                    absl::Span<float> values,
                                    const Threads& threads) {
  absl::ReaderMutexLock lock(mutex_);
  const Buffer<RowId> found = rows_->Find(refs, threads);
  for (size_t i = 0; i < refs.size(); ++i)
    Read(options_.padding_key, found[i], Unknown::kMean, &values[i * dim_]);
  return absl::OkStatus();
}

absl::Status LocalStore::Counts(Keys keys, absl::Span<int64_t> counts,
                                const Threads& threads) {
  absl::ReaderMutexLock lock(mutex_);
  const Buffer<RowId> found = rows_->Find(keys, threads);
  std::transform(found.begin(), found.end(), counts.begin(), [&](RowId row) {
    return row == kNoRow ? kNoCount : rows_->count(row);
  });
  return absl::OkStatus();
}

absl::Status LocalStore::Slots(Keys keys, absl::Span<float> slots,
                               const Threads& threads) {
  absl::ReaderMutexLock lock(mutex_);
  const size_t width = rows_->slot_floats();
  const Buffer<RowId> found = rows_->Find(keys, threads);
  for (size_t i = 0; i < keys.size(); ++i) {
    float* out = slots.data() + i * width;
    if (found[i] != kNoRow) {
      std::copy_n(rows_->slots(found[i]), width, out);
    } else {
      std::fill_n(out, width,
                  keys[i] == options_.padding_key
                      ? 0
                      : options_.optimizer.initial_accumulator);
    }
  }
  return absl::OkStatus();
}

absl::Status LocalStore::Export(
    absl::FunctionRef<absl::StatusOr<float*>(int64_t rows)> allocate,
    KeySink keys, const Threads& threads) {
  absl::ReaderMutexLock lock(mutex_);
  CARLS_ASSIGN_OR_RETURN(float* values, allocate(rows_->size()));
  threads.For(rows_->size(), Grain(dim_), [&](size_t begin, size_t end) {
    for (size_t row = begin; row < end; ++row) {
      keys(row, rows_->key(row));
      std::copy_n(rows_->values(row), dim_, values + row * dim_);
    }
  });
  return absl::OkStatus();
}

absl::Status LocalStore::Add(Keys keys, const Threads& threads) {
  absl::MutexLock writer(writers_mutex_);
  absl::MutexLock lock(mutex_);
  const Surplus surplus = FindSurplus(keys, *rows_, options_);
  Growth growth(*rows_, options_, share_);
  CARLS_ASSIGN_OR_RETURN(const Buffer<RowId> found,
                         growth.FindOrAdd(keys.subspan(surplus.keys), threads));
  growth.InitializeValues(threads);
  growth.Keep();
  evictions_ += surplus.evictions;
  trees_.Update(*rows_, {});
  Evict(found);
  return absl::OkStatus();
}

absl::Status LocalStore::Assign(const Assignment& whole,
                                const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(const Magnitudes magnitudes,
                         CheckAssignment(whole, given_));
  absl::MutexLock writer(writers_mutex_);
  absl::MutexLock lock(mutex_);
  const Surplus surplus = FindSurplus(whole.keys, *rows_, options_);
  const Assignment assignment = whole.WithoutFirst(surplus.keys, dim_);
  Growth growth(*rows_, options_, share_);
  CARLS_ASSIGN_OR_RETURN(const Buffer<RowId> found,
                         growth.FindOrAdd(assignment.keys, threads));
  std::vector<RowId> recounted;
  if (!assignment.counts.empty())
    std::remove_copy(found.begin(), found.end(), std::back_inserter(recounted),
                     kNoRow);
  WriteAssignment(assignment, found.span(), *rows_, threads);
  growth.Keep();
  evictions_ += surplus.evictions;
  magnitudes_.Cover(magnitudes);
  trees_.Update(*rows_, recounted);
  coded_.MarkStale(*rows_, found.span());
  Evict(found);
  return absl::OkStatus();
}

absl::Status LocalStore::Remove(Keys keys, const Threads& threads) {
  absl::MutexLock writer(writers_mutex_);
  absl::MutexLock lock(mutex_);
  const Buffer<RowId> found = rows_->Find(keys, threads);
  removals_.Record(keys);
  last_removal_ = removals_.last_stamp();
  // From the back, so that no row moves before its turn.
  std::sort(found.begin(), found.end(), std::greater<>());
  const RowId* end =
      std::unique(found.begin(), std::find(found.begin(), found.end(), kNoRow));
  const absl::Span<const RowId> removed(found.data(), end - found.data());
  for (RowId row : removed) rows_->Remove(row);
  NoteRemoved(removed);
  return absl::OkStatus();
}

void LocalStore::NoteRemoved(absl::Span<const RowId> rows) {
  share_.Resize(rows_->bytes()).IgnoreError();
  if (rows_->ShrinkIfSparse()) {
    // The next draw and search make these anew, at the new size.
    trees_.Clear();
    coded_.Clear();
    return ReleaseFreedMemory();
  }
  trees_.Update(*rows_, rows);
  coded_.MarkStale(*rows_, rows);
}

void LocalStore::Evict(absl::Span<const RowId> used) {
  rows_->Touch(used);
  while (rows_->Surplus() != kNoRow) {
    RowId removed[4096];
    size_t count = 0;
    for (; count < std::size(removed) && rows_->Surplus() != kNoRow; ++count)
      rows_->Remove(removed[count] = rows_->Surplus());
    evictions_ += count;
    NoteRemoved({removed, count});
  }
}

RemovalLog::State LocalStore::Removals() const {
  absl::ReaderMutexLock lock(mutex_);
  return removals_.state();
}

absl::StatusOr<ClientState> LocalStore::WithoutRemoved(
    const ClientState& client, const Threads& threads) const {
  const std::vector<int64_t>& stamps = client.last_removals;
  if (std::all_of(stamps.begin(), stamps.end(),
                  [&](int64_t stamp) { return stamp >= last_removal_; }))
    return client;
  CARLS_ASSIGN_OR_RETURN(std::vector<Gradient> gradients,
                         UnpackGradients(client.waiting, given_, threads));
  CARLS_RETURN_IF_ERROR(CheckRange("The number of last_removals", stamps.size(),
                                   gradients.size(), gradients.size()));
  for (size_t i = 0; i < stamps.size(); ++i)
    gradients[i].origin.last_removal = stamps[i];
  removals_.DropRemoved(absl::MakeSpan(gradients), *rows_);
  return ClientState{client.auto_apply, PackGradients(gradients)};
}

absl::Status LocalStore::Save(const ClientState& client, ByteSink sink,
                              const Threads& threads) {
  absl::MutexLock writer(writers_mutex_);
  const Progress progress = {options_.seed,
                             training_draws_,
                             inference_draws_,
                             step_,
                             options_.optimizer.learning_rate,
                             admissions_,
                             evictions_};
  CARLS_ASSIGN_OR_RETURN(const ClientState saved,
                         WithoutRemoved(client, threads));
  return WriteTable(given_, progress, saved, *rows_, sketch_.get(), sink,
                    threads);
}

absl::Status LocalStore::Restore(const ByteSource& source, bool optimizer_state,
                                 const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(LoadedTable loaded,
                         ReadTable(source, given_, optimizer_state, threads));
  const Progress& progress = loaded.progress;
  absl::MutexLock writer(writers_mutex_);
  absl::MutexLock lock(mutex_);
  CARLS_RETURN_IF_ERROR(share_.Resize(loaded.rows->bytes()));
  rows_.swap(loaded.rows);  // The old rows are freed once the locks are.
  sketch_.swap(loaded.sketch);
  magnitudes_ = loaded.magnitudes;
  admissions_ = progress.admissions;
  evictions_ = progress.evictions;
  options_.seed = progress.seed;
  training_draws_ = progress.training_draws;
  inference_draws_ = progress.inference_draws;
  step_ = optimizer_state ? progress.step : 0;
  options_.optimizer.learning_rate =
      optimizer_state ? progress.learning_rate : given_.optimizer.learning_rate;
  trees_.Clear();
  coded_.Clear();
  Evict({});
  return absl::OkStatus();
}

absl::Status LocalStore::Search(const SearchRequest& request, KeySink keys,
                                absl::Span<float> scores,
                                const Threads& threads) {
  CARLS_RETURN_IF_ERROR(
      FiniteMagnitude("inputs", request.queries, dim_).status());
  absl::ReaderMutexLock lock(mutex_);
  if (request.temperature) {
    CARLS_RETURN_IF_ERROR(CheckPositive("temperature", *request.temperature));
    return SampleFromSoftmax(*rows_, options_.padding_key, request,
                             NextRandom(true), keys, scores, threads);
  }
  return carls::Search(*rows_, coded_, options_, request, keys, scores,
                       threads);
}

}  // namespace carls
