// LocalStore's draws and losses.

#include "kernels/store/local_store.h"

#include "kernels/loss/exact_loss.h"
#include "kernels/loss/example_loss.h"
#include "kernels/sampling/sampler.h"

namespace carls {
namespace {

Unknown UnknownFor(const DrawRequest& request) {
  return request.inference ? Unknown::kMean : Unknown::kInitialValue;
}

}  // namespace

Distribution LocalStore::DistributionOf(const Sampler& sampler) {
  const bool by_count =
      sampler.distribution == Sampler::Distribution::kFrequency;
  return Distribution(sampler.distribution, rows_->size(),
                      by_count ? trees_.Get(*rows_, sampler.power) : nullptr);
}

void LocalStore::Do(calls::Weigh& call, const Threads& threads) {
  absl::ReaderMutexLock lock(mutex_);
  const Distribution distribution = DistributionOf(call.sampler);
  const Buffer<RowId> found = rows_->Find(call.keys, threads);
  std::transform(found.begin(), found.end(), call.weights.begin(),
                 [&](RowId row) { return distribution.Weight(row); });
  call.total = distribution.total();
}

Random LocalStore::NextRandom(bool inference, bool peek) {
  const Random random = inference
                            ? RandomStream(progress_.seed, Stream::kInference)
                                  .Fork(inference_draws_.fetch_add(!peek))
                            : RandomStream(progress_.seed, Stream::kTraining)
                                  .Fork(training_draws_.fetch_add(!peek));
  // Shards have one seed, for their initial values, but must draw
  // independently.
  return options_.shard.count == 1 ? random : random.Fork(options_.shard.index);
}

void LocalStore::Do(calls::DrawSample& call, const Threads& threads) {
  const Positives& positives = *call.positives;
  absl::ReaderMutexLock lock(mutex_);
  const Buffer<RowId> positive_rows = rows_->Find(positives.keys, threads);
  Draw draw = DrawNegatives(call.request, DistributionOf(call.request.sampler),
                            positives, positive_rows,
                            NextRandom(call.request.inference), threads);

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
  Sample& sample = call.sample;
  sample.table_size = rows_->size();
  sample.width = draw.width;
  sample.slots = std::move(draw.rows);
  sample.log_counts = std::move(draw.log_counts);
  sample.positive_log_counts = std::move(draw.positive_log_counts);
  sample.positive_places = Buffer<int32_t>(positive_rows.size());
  for (size_t i = 0; i < positive_rows.size(); ++i)
    sample.positive_places[i] = places.Find(positive_rows[i]);

  std::vector<Key> keys = positives.keys;
  for (size_t i = positive_rows.size(); i < needed.size(); ++i) {
    sample.negatives.push_back(rows_->ref(needed[i]));
    keys.push_back(rows_->key(needed[i]));
  }
  if (call.contents.keys)
    sample.keys = OwnedKeys(Keys(keys).subspan(positive_rows.size()));
  if (!call.contents.values) return;
  CheckMemory(4.0 * needed.size() * width_, "This draw");
  rows_->storage().Fetch(needed, Access::kRead);
  sample.values = Buffer<float>(needed.size() * width_);
  threads.For(needed.size(), Grain(width_), [&](size_t begin, size_t end) {
    const size_t distance = simd::PrefetchDistance(width_);
    for (size_t i = begin, fetched = begin; i < end; ++i) {
      for (; fetched < std::min(end, i + distance); ++fetched) {
        if (needed[fetched] != kNoRow)
          rows_->storage().Prefetch(needed[fetched]);
      }
      rows_.Read(keys[i], needed[i], UnknownFor(call.request), true,
                 &sample.values[i * width_]);
    }
  });
}

void LocalStore::Do(const calls::PerExampleLoss& call, const Threads& threads) {
  const auto& [request, objective, batch, parts] = call;
  const Keys keys = batch.positives->keys;
  CheckMemory(4.0 * keys.size() * width_, "This loss");
  const Buffer<float> values(keys.size() * width_);
  absl::ReaderMutexLock lock(mutex_);
  const Buffer<RowId> found = rows_.FindAndRead(keys, UnknownFor(request), true,
                                                values.data(), threads);
  const Draw draw =
      DrawNegatives(request, DistributionOf(request.sampler), *batch.positives,
                    found, NextRandom(request.inference), threads);
  rows_->storage().Fetch(draw.rows.span(), Access::kRead);
  const ExampleLoss loss(objective, request.sampler.redraws(),
                         request.num_samples, rows_->size());
  carls::PerExampleLoss(*rows_, draw, values.data(), loss, batch, parts,
                        threads);
}

void LocalStore::Do(const calls::ExactLoss& call, const Threads& threads) {
  const auto& [batch, losses] = call;
  const Keys keys = batch.positives->keys;
  CheckMemory(4.0 * keys.size() * width_, "This loss");
  const Buffer<float> values(keys.size() * width_);
  std::optional<SharedLock> lock(std::in_place, mutex_);
  const Instant now(rows_, mutex_);
  const Buffer<RowId> found =
      rows_.FindAndRead(keys, Unknown::kMean, true, values.data(), threads);
  lock.reset();
  carls::ExactLoss(batch, width_, values.span(),
                   carls::SumOverOthers(now, batch, found.span(), threads),
                   losses);
}

void LocalStore::Do(calls::CopyRows& call, const Threads& threads) {
  absl::ReaderMutexLock lock(mutex_);
  const size_t own = call.keys.size(), count = rows_->size();
  CheckMemory((4.0 * width_ + 16) * (own + count), "This loss");
  if (options_.disk)
    options_.disk->CheckFits("An exact loss that trains", 4.0 * width_ * count);
  AllRows& all = call.all;
  all.refs.resize(count);
  all.values = Buffer<float>((own + count) * width_);
  all.places = rows_.FindAndRead(call.keys, Unknown::kInitialValue, true,
                                 all.values.data(), threads);
  threads.For(count, Grain(width_), [&](size_t begin, size_t end) {
    std::vector<RowId> rows(end - begin);
    std::iota(rows.begin(), rows.end(), begin);
    rows_->storage().Fetch(rows, Access::kScan);
    for (size_t row : rows) {
      all.refs[row] = rows_->ref(row);
      rows_->storage().Read(row, &all.values[(own + row) * width_], true);
    }
  });
}

std::vector<simd::ExpSum> LocalStore::SumOverOthers(Batch batch,
                                                    const Threads& threads) {
  std::optional<SharedLock> lock(std::in_place, mutex_);
  const Instant now(rows_, mutex_);
  const Buffer<RowId> found = rows_->Find(batch.positives->keys, threads);
  lock.reset();
  return carls::SumOverOthers(now, batch, found.span(), threads);
}

void LocalStore::DrawWithTimes(const DrawRequest& request,
                               const Positives& positives,
                               AllocateMemo allocate, const Threads& threads) {
  absl::ReaderMutexLock lock(mutex_);
  carls::DrawWithTimes(request, DistributionOf(request.sampler), positives,
                       *rows_, options_.shard, NextRandom(request.inference),
                       allocate, threads);
}

}  // namespace carls
