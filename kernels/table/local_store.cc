#include "kernels/table/local_store.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/simd/prefetch.h"
#include "kernels/table/assignment.h"
#include "kernels/table/exact_loss.h"
#include "kernels/table/offer.h"
#include "kernels/table/per_example_loss.h"
#include "kernels/table/row_map.h"
#include "kernels/table/search.h"
#include "kernels/table/softmax_sample.h"
#include "kernels/table/status.h"
#include "kernels/table/table_reader.h"
#include "kernels/table/table_writer.h"

namespace carls {
namespace {

Unknown UnknownFor(const DrawRequest& request) {
  return request.inference ? Unknown::kMean : Unknown::kInitialValue;
}

}  // namespace

LocalStore::LocalStore(TableOptions options, std::shared_ptr<Budget> budget)
    : given_(options),
      dim_(options.dim),
      options_(std::move(options)),
      rows_(std::make_unique<Rows>(given_)),
      sketch_(given_.min_count > 1 ? std::make_unique<Sketch>() : nullptr),
      share_(std::move(budget), sketch_ ? Sketch::kBytes : 0),
      magnitudes_(InitialMagnitudes(given_)),
      coded_(dim_) {}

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

inline void LocalStore::Read(Key key, RowId row, Unknown unknown,
                             float* values) const {
  const absl::Span<float> out(values, dim_);
  if (row != kNoRow) {
    std::copy_n(rows_->values(row), dim_, values);
  } else if (key == options_.padding_key) {
    std::fill(out.begin(), out.end(), 0.0f);
  } else if (unknown == Unknown::kInitialValue) {
    options_.initializer.Fill(options_.seed, Fingerprint(key), out);
  } else {
    options_.initializer.FillWithMean(out);
  }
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
  Growth growth(*rows_, options_, share_);
  CARLS_ASSIGN_OR_RETURN(const Buffer<RowId> found,
                         growth.FindOrAdd(keys, threads));
  growth.InitializeValues(threads);
  growth.Keep();
  trees_.Update(*rows_, {});
  Evict(found);
  return absl::OkStatus();
}

absl::Status LocalStore::Assign(const Assignment& assignment,
                                const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(const Magnitudes magnitudes,
                         CheckAssignment(assignment, given_));
  absl::MutexLock writer(writers_mutex_);
  absl::MutexLock lock(mutex_);
  Growth growth(*rows_, options_, share_);
  CARLS_ASSIGN_OR_RETURN(const Buffer<RowId> found,
                         growth.FindOrAdd(assignment.keys, threads));
  std::vector<RowId> recounted;
  if (!assignment.counts.empty())
    std::remove_copy(found.begin(), found.end(), std::back_inserter(recounted),
                     kNoRow);
  WriteAssignment(assignment, found.span(), *rows_, threads);
  growth.Keep();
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

absl::StatusOr<std::vector<PlacedTerms>> LocalStore::Place(
    absl::Span<const Gradient> step, const Admission* admission, Growth& growth,
    std::vector<RowId>& counted, const Threads& threads) {
  std::vector<PlacedTerms> terms;
  // Counted keys go first: the others share in a row that these create.
  for (size_t g = 0; g < step.size(); ++g) {
    if (!step[g].counted) continue;
    CARLS_ASSIGN_OR_RETURN(
        Buffer<RowId> found,
        admission ? growth.FindOrAdd(
                        admission->Admitted(g, options_.padding_key), threads)
                  : growth.FindOrAdd(step[g].keys.keys(), threads));
    std::remove_copy(found.begin(), found.end(), std::back_inserter(counted),
                     kNoRow);
    terms.push_back(
        {step[g].vectors.data(), step[g].key_terms, std::move(found)});
  }
  for (const Gradient& gradient : step) {
    if (!gradient.counted) {
      terms.push_back({gradient.vectors.data(), gradient.key_terms,
                       rows_->Find(gradient.keys.keys(), threads)});
    }
    terms.push_back({gradient.vectors.data(), gradient.ref_terms,
                     rows_->Find(gradient.refs.span(), threads)});
  }
  growth.InitializeValues(threads);
  return terms;
}

Buffer<float> LocalStore::SpreadRows() const {
  const size_t count = StepReport::RowsOf(rows_->size(), dim_);
  Buffer<float> values(count * dim_);
  for (size_t i = 0; i < count; ++i)
    std::copy_n(rows_->values(i * rows_->size() / count), dim_,
                &values[i * dim_]);
  return values;
}

absl::Status LocalStore::Apply(const Step& step, const Threads& threads) {
  absl::MutexLock writer(writers_mutex_);
  absl::MutexLock lock(mutex_);
  std::optional<Admission> admission;
  if (sketch_)
    admission.emplace(*rows_, *sketch_, options_.min_count, step.gradients,
                      threads);
  Growth growth(*rows_, options_, share_);
  std::vector<RowId> counted;
  CARLS_ASSIGN_OR_RETURN(
      const auto terms, Place(step.gradients, admission ? &*admission : nullptr,
                              growth, counted, threads));

  const Update update(rows_.get(), dim_, terms, threads);
  const double bound = SumOfBounds(step.gradients, magnitudes_.values);
  const Optimizer& optimizer = options_.optimizer;
  simd::Descent descent = {optimizer, step_ + 1, step.scale};
  if (optimizer.clip_norm) {
    const double norm = update.Norm(bound) * std::abs(step.scale);
    if (norm > *optimizer.clip_norm)
      descent.scale *= *optimizer.clip_norm / norm;
  }
  const std::optional<Magnitudes> magnitudes =
      update.Forecast(descent, magnitudes_, bound);
  if (!magnitudes) {
    return absl::InvalidArgumentError(
        absl::StrCat("The waiting step of table \"", options_.name,
                     "\" would overflow float32: its gradient is up to ",
                     bound * std::abs(step.scale), " and the learning rate is ",
                     optimizer.learning_rate,
                     ". The step was discarded, and the table is as it was."));
  }
  if (step.report != nullptr) {
    step.report->values = SpreadRows();
    update.Report(descent, *step.report);
  }
  update.Apply(descent);

  admissions_ += growth.Keep();
  magnitudes_ = *magnitudes;
  ++step_;
  if (admission) admission->Commit();
  for (RowId row : counted) rows_->set_count(row, rows_->count(row) + 1);
  trees_.Update(*rows_, counted);
  for (const PlacedTerms& part : terms)
    coded_.MarkStale(*rows_, part.rows.span());
  Evict(counted);
  return absl::OkStatus();
}

absl::Status LocalStore::SetLearningRate(float rate, const Threads&) {
  CARLS_RETURN_IF_ERROR(CheckPositive("learning_rate", rate));
  absl::MutexLock writer(writers_mutex_);
  absl::MutexLock lock(mutex_);
  options_.optimizer.learning_rate = rate;
  return absl::OkStatus();
}

Distribution LocalStore::DistributionOf(const Sampler& sampler) {
  const bool by_count =
      sampler.distribution == Sampler::Distribution::kFrequency;
  return Distribution(sampler.distribution, rows_->size(),
                      by_count ? trees_.Get(*rows_, sampler.power) : nullptr);
}

absl::StatusOr<double> LocalStore::Weigh(const Sampler& sampler, Keys keys,
                                         absl::Span<double> weights,
                                         const Threads& threads) {
  absl::ReaderMutexLock lock(mutex_);
  const Distribution distribution = DistributionOf(sampler);
  const Buffer<RowId> found = rows_->Find(keys, threads);
  std::transform(found.begin(), found.end(), weights.begin(),
                 [&](RowId row) { return distribution.Weight(row); });
  return distribution.total();
}

Random LocalStore::NextRandom(bool inference) {
  const Random random = inference
                            ? RandomStream(options_.seed, Stream::kInference)
                                  .Fork(inference_draws_++)
                            : RandomStream(options_.seed, Stream::kTraining)
                                  .Fork(training_draws_++);
  // Shards have one seed, for their initial values, but must draw
  // independently.
  return options_.shard.count == 1 ? random : random.Fork(options_.shard.index);
}

Draw LocalStore::NextDraw(const DrawRequest& request,
                          const Positives& positives,
                          absl::Span<const RowId> positive_rows,
                          const Threads& threads) {
  return DrawNegatives(request, DistributionOf(request.sampler), positives,
                       positive_rows, NextRandom(request.inference), threads);
}

absl::StatusOr<Sample> LocalStore::DrawSample(const DrawRequest& request,
                                              const Positives& positives,
                                              SampleContents contents,
                                              const Threads& threads) {
  absl::ReaderMutexLock lock(mutex_);
  const Buffer<RowId> positive_rows = rows_->Find(positives.keys, threads);
  Draw draw = NextDraw(request, positives, positive_rows.span(), threads);

  // The rows to read, and in place of the draw's rows their numbers.
  std::vector<RowId> needed(positive_rows.begin(), positive_rows.end());
  RowMap places;
  places.Reset(std::min<size_t>(draw.rows.size(), rows_->size()));
  static_assert(kNoRow == Sample::kVoid && RowMap::kAbsent == Sample::kVoid);
  for (RowId& row : draw.rows) {
    if (row == kNoRow) continue;
    if (places.Insert(row)) {
      rows_->PrefetchRecord(row);
      needed.push_back(row);
    }
    row = places.Find(row);
  }
  Sample sample;
  sample.table_size = rows_->size();
  sample.width = draw.width;
  sample.slots = std::move(draw.rows);
  sample.log_counts = std::move(draw.log_counts);
  sample.positive_log_counts = std::move(draw.positive_log_counts);
  sample.positive_places = Buffer<int32_t>(positive_rows.size());
  std::transform(positive_rows.begin(), positive_rows.end(),
                 sample.positive_places.begin(),
                 [&](RowId row) { return places.Find(row); });

  std::vector<Key> keys = positives.keys;
  for (size_t i = positive_rows.size(); i < needed.size(); ++i) {
    sample.negatives.push_back(rows_->ref(needed[i]));
    keys.push_back(rows_->key(needed[i]));
  }
  if (contents.keys)
    sample.keys = OwnedKeys(Keys(keys).subspan(positive_rows.size()));
  if (!contents.values) return sample;
  CARLS_RETURN_IF_ERROR(CheckMemory(4.0 * needed.size() * dim_, "This draw"));
  sample.values = Buffer<float>(needed.size() * dim_);
  threads.For(needed.size(), Grain(dim_), [&](size_t begin, size_t end) {
    const size_t distance = simd::PrefetchDistance(dim_);
    for (size_t i = begin, fetched = begin; i < end; ++i) {
      for (; fetched < std::min(end, i + distance); ++fetched) {
        if (needed[fetched] != kNoRow)
          simd::PrefetchRow(rows_->values(needed[fetched]), dim_);
      }
      Read(keys[i], needed[i], UnknownFor(request), &sample.values[i * dim_]);
    }
  });
  return sample;
}

absl::Status LocalStore::PerExampleLoss(const DrawRequest& request,
                                        const Objective& objective, Batch batch,
                                        const LossParts& parts,
                                        const Threads& threads) {
  const Keys keys = batch.positives.keys;
  CARLS_RETURN_IF_ERROR(CheckMemory(4.0 * keys.size() * dim_, "This loss"));
  const Buffer<float> values(keys.size() * dim_);
  absl::ReaderMutexLock lock(mutex_);
  const Buffer<RowId> found =
      FindAndRead(keys, UnknownFor(request), values.data(), threads);
  carls::PerExampleLoss(
      *rows_, NextDraw(request, batch.positives, found.span(), threads),
      values.data(), ExampleLoss(objective, request.num_samples, rows_->size()),
      batch, parts, threads);
  return absl::OkStatus();
}

absl::Status LocalStore::ExactLoss(Batch batch, absl::Span<float> losses,
                                   const Threads& threads) {
  const Keys keys = batch.positives.keys;
  CARLS_RETURN_IF_ERROR(CheckMemory(4.0 * keys.size() * dim_, "This loss"));
  const Buffer<float> values(keys.size() * dim_);
  absl::ReaderMutexLock lock(mutex_);
  const Buffer<RowId> found =
      FindAndRead(keys, Unknown::kMean, values.data(), threads);
  carls::ExactLoss(batch, dim_, values.span(),
                   carls::SumOverOthers(*rows_, batch, found.span(), threads),
                   losses);
  return absl::OkStatus();
}

std::vector<simd::ExpSum> LocalStore::SumOverOthers(Batch batch,
                                                    const Threads& threads) {
  absl::ReaderMutexLock lock(mutex_);
  return carls::SumOverOthers(*rows_, batch,
                              rows_->Find(batch.positives.keys, threads).span(),
                              threads);
}

absl::Status LocalStore::MakeOffer(const DrawRequest& request,
                                   const Positives& positives,
                                   AllocateMemo allocate,
                                   const Threads& threads) {
  absl::ReaderMutexLock lock(mutex_);
  const Buffer<RowId> found = rows_->Find(positives.keys, threads);
  const Distribution distribution = DistributionOf(request.sampler);
  const Random random = NextRandom(request.inference);
  const Draw draw = DrawNegatives(request, distribution, positives,
                                  found.span(), random.Fork(0), threads);
  return WriteOffer({request, distribution, positives, found.span(), draw},
                    *rows_, options_.shard, random.Fork(1), allocate);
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
  return WriteTable(given_, progress, client, *rows_, sketch_.get(), sink,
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
