#include "kernels/store/combining_store.h"

#include <algorithm>
#include <cmath>
#include <variant>

#include "absl/cleanup/cleanup.h"
#include "kernels/model/assignment.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

// These keep one search from making a scan much longer for the others.
constexpr size_t kMostOwnQueries = 8;
constexpr size_t kMostSharedQueries = 256;
constexpr size_t kMostSharedK = 128;
constexpr size_t kMostFilterKeys = 4096;

// Whether one request can have the filters of both. A filter that is absent
// stands there as an empty list.
bool CanJoin(const SearchRequest& a, const SearchRequest& b) {
  for (const FilterKind& kind : kFilterKinds) {
    if (!kind.passes_if_empty() && (a.filters.*kind.lists).has_value() !=
                                       (b.filters.*kind.lists).has_value())
      return false;
  }
  return a.cosine == b.cosine && a.loss_temperature == b.loss_temperature &&
         a.popular == b.popular && a.own.empty() == b.own.empty() &&
         a.reads_own == b.reads_own;
}

// Several requests as one, with the largest k. All keys that their filters list
// are to be left out.
class JoinedRequest {
 public:
  void Append(const SearchRequest& own) {
    queries_.insert(queries_.end(), own.queries.begin(), own.queries.end());
    own_.insert(own_.end(), own.own.begin(), own.own.end());
    for (size_t q = 0; q < own.query_count(); ++q) {
      for (size_t f = 0; f < std::size(kFilterKinds); ++f) {
        const std::optional<KeyLists>& lists =
            own.filters.*kFilterKinds[f].lists;
        KeyListViews& joined = kFilterKinds[f].has_tags() ? tags_[f] : exclude_;
        const Keys listed = lists ? (*lists)[q] : Keys();
        joined.keys.insert(joined.keys.end(), listed.begin(), listed.end());
        tags_[f].starts.push_back(tags_[f].keys.size());
      }
      exclude_.starts.push_back(exclude_.keys.size());
    }
    const size_t k = std::max(request_.k, own.k);
    request_ = own;
    request_.k = k;
  }

  const SearchRequest& Finish() {
    request_.queries = queries_;
    request_.own = own_;
    for (size_t f = 0; f < std::size(kFilterKinds); ++f) {
      std::optional<KeyLists>& lists = request_.filters.*kFilterKinds[f].lists;
      const bool matters = !tags_[f].keys.empty() ||
                           (lists && !kFilterKinds[f].passes_if_empty());
      lists = matters ? std::optional(tags_[f].lists()) : std::nullopt;
    }
    request_.filters.exclude = exclude_.lists();
    return request_;
  }

 private:
  SearchRequest request_;
  std::vector<float> queries_;
  std::vector<Key> own_;
  KeyListViews exclude_ = {{}, {0}};
  std::vector<KeyListViews> tags_{std::size(kFilterKinds), exclude_};
};

}  // namespace

void CombiningStore::Dispatch(calls::Any call, const Threads& threads) {
  if (const auto search = std::get_if<calls::Search*>(&call);
      search != nullptr && IsWorthCombining((*search)->request))
    return Search(**search, threads);
  std::visit([&](auto* chosen) { store_.Run(*chosen, threads); }, call);
}

bool CombiningStore::IsWorthCombining(const SearchRequest& request) const {
  size_t filter_keys = 0;
  for (const FilterKind& kind : kFilterKinds) {
    const std::optional<KeyLists>& lists = request.filters.*kind.lists;
    if (!lists) continue;
    if (!kind.has_tags() && kind.rule != FilterRule::kNone) return false;
    filter_keys += lists->keys.size();
  }
  return request.recall == 1 && !request.temperature && request.ranks.empty() &&
         request.k <= kMostSharedK && filter_keys <= kMostFilterKeys &&
         !request.queries.empty() &&
         request.queries.size() <= kMostOwnQueries * dim_ &&
         store_.value_count() >= least_values_ &&
         std::isfinite(
             simd::MaxAbs(request.queries.data(), request.queries.size()));
}

void CombiningStore::Search(const calls::Search& call, const Threads& threads) {
  Waiter own = {call};
  absl::ReleasableMutexLock lock(mutex_);
  waiting_.push_back(&own);
  const auto may_go = [&] {
    mutex_.AssertReaderHeld();
    return own.taken ? own.released : !scanning_;
  };
  mutex_.Await(absl::Condition(&may_go));
  if (own.taken) {
    lock.Release();
    // If the shared scan failed, each search meets its own error.
    if (!own.answered) store_.Run(calls::Search(call), threads);
    return;
  }
  const std::vector<Waiter*> batch = TakeBatch(own);
  scanning_ = true;
  lock.Release();
  const absl::Cleanup release = [&] {
    absl::MutexLock lock(mutex_);
    for (Waiter* waiter : batch) waiter->released = true;
    scanning_ = false;
  };
  if (batch.size() == 1) return store_.Run(calls::Search(call), threads);
  // One client's going must not end the others' searches.
  Scan(batch, threads.With(nullptr));
  for (Waiter* waiter : batch) waiter->answered = true;
  combined_ += batch.size();
}

std::vector<CombiningStore::Waiter*> CombiningStore::TakeBatch(Waiter& leader) {
  waiting_.remove(&leader);
  std::vector<Waiter*> batch = {&leader};
  batch.reserve(kMostSharedQueries);  // Nothing throws once a waiter is taken.
  const SearchRequest& first = leader.call.request;
  size_t queries = first.query_count();
  waiting_.remove_if([&](Waiter* waiter) {
    const SearchRequest& other = waiter->call.request;
    if (!CanJoin(first, other) ||
        queries + other.query_count() > kMostSharedQueries)
      return false;
    queries += other.query_count();
    batch.push_back(waiter);
    return waiter->taken = true;
  });
  return batch;
}

void CombiningStore::Scan(const std::vector<Waiter*>& batch,
                          const Threads& threads) {
  JoinedRequest joined;
  // Each query's search, and where its results start there.
  std::vector<std::pair<const calls::Search*, size_t>> owners;
  for (const Waiter* waiter : batch) {
    const SearchRequest& own = waiter->call.request;
    joined.Append(own);
    for (size_t q = 0; q < own.query_count(); ++q)
      owners.emplace_back(&waiter->call, q * own.k);
  }
  const SearchRequest& request = joined.Finish();
  const size_t k = request.k;
  const Buffer<float> scores(owners.size() * k);
  const auto pass_on = [&](size_t place, Key key) {
    const auto [call, start] = owners[place / k];
    if (place % k < call->request.k) call->keys(start + place % k, key);
  };
  store_.Run(calls::Search{request, pass_on, scores.span()}, threads);
  for (size_t q = 0; q < owners.size(); ++q) {
    const auto [call, start] = owners[q];
    std::copy_n(&scores[q * k], call->request.k, &call->scores[start]);
  }
}

}  // namespace carls
