// LocalStore's searches.

#include "kernels/store/local_store.h"

#include <vector>

#include "kernels/search/search.h"
#include "kernels/search/softmax_sample.h"

namespace carls {

Searched LocalStore::AsSearched() {
  return {mutex_,   rows_,  progress_,   outside_tags_,
          options_, index_, popularity_, auditor_};
}

void LocalStore::Do(const calls::Search& call, const Threads& threads) {
  const auto& [request, keys, scores] = call;
  FiniteMagnitude("inputs", request.queries, dim_);
  CheckShare("recall", request.recall);
  CheckPositive("temperature", request.loss_temperature.value_or(1));
  if (!request.temperature)
    return carls::Search(AsSearched(), request, keys, scores, threads);
  CheckPositive("temperature", *request.temperature);
  std::optional<SharedLock> lock(std::in_place, mutex_);
  mutex_.AssertReaderHeld();  // Clang does not see into an optional.
  const Instant now(rows_, mutex_);
  const Buffer<RowId> excluded =
      rows_->Find(request.filters.exclude->keys, threads);
  const Random random = NextRandom(true);
  SearchRequest draw = request;
  draw.cosine = request.cosine.value_or(progress_.cosine);
  lock.reset();
  SampleFromSoftmax(now, options_.padding_key, draw, excluded.span(), random,
                    keys, scores, threads);
}

void LocalStore::Do(const calls::Score& call, const Threads& threads) {
  FiniteMagnitude("inputs", call.queries, dim_);
  ScoreKeys(AsSearched(), call.queries, call.keys, call.cosine, call.scores,
            threads);
}

void LocalStore::Do(const calls::MostCommon& call, const Threads&) {
  const SharedLock lock(mutex_);
  const Instant now(rows_, mutex_);
  const std::vector<RowId> top =
      popularity_.Top({now, options_.key_type, call.n, false},
                      Filter(now, {}, nullptr, {}), call.n);
  for (size_t i = 0; i < call.n; ++i) {
    const bool found = i < top.size();
    call.keys(i, found ? rows_->key(top[i]) : options_.padding_key);
    call.counts[i] = found ? rows_->count(top[i]) : calls::Counts::kNoRowCount;
  }
}

void LocalStore::Do(const calls::BuildIndex& call, const Threads& threads) {
  const bool cosine = [&] {
    absl::ReaderMutexLock lock(mutex_);
    return call.cosine.value_or(progress_.cosine);
  }();
  std::optional<Instant> now;
  index_.Read(
      mutex_, [&]() -> const Instant& { return now.emplace(rows_, mutex_); },
      {true, cosine}, threads, [](const Cells&, const SearchIndex::Lag*) {});
}

}  // namespace carls
