#include "kernels/store/combining_store.h"

#include <algorithm>
#include <variant>

#include "absl/cleanup/cleanup.h"
#include "kernels/base/status.h"
#include "kernels/model/assignment.h"

namespace carls {
namespace {

// These keep one search from making a scan much longer for the others.
constexpr size_t kMostOwnQueries = 8;
constexpr size_t kMostSharedQueries = 256;
constexpr size_t kMostSharedK = 128;
constexpr size_t kMostFilterKeys = 4096;

constexpr std::optional<KeyLists> SearchRequest::* kTagFilters[] = {
    &SearchRequest::with_tags, &SearchRequest::with_any_tag,
    &SearchRequest::without_tags};

// Several requests as one, with the largest k.
class JoinedRequest {
 public:
  void Append(const SearchRequest& own) {
    queries_.insert(queries_.end(), own.queries.begin(), own.queries.end());
    own_.insert(own_.end(), own.own.begin(), own.own.end());
    for (size_t q = 0; q < own.exclude.size(); ++q) {
      exclude_.keys.insert(exclude_.keys.end(), own.deny.begin(),
                           own.deny.end());
      EndList(exclude_, own.exclude[q]);
      for (size_t f = 0; f < std::size(kTagFilters); ++f) {
        const std::optional<KeyLists>& tags = own.*kTagFilters[f];
        EndList(tags_[f], tags ? (*tags)[q] : Keys());
      }
    }
    request_.k = std::max(request_.k, own.k);
    request_.cosine = own.cosine;
    request_.popular = own.popular;
    request_.reads_own = own.reads_own;
    // Of the filters, this alone differs from an empty list when it is absent.
    request_.with_any_tag = own.with_any_tag;
  }

  const SearchRequest& Finish() {
    request_.queries = queries_;
    request_.own = own_;
    request_.exclude = exclude_.lists();
    for (size_t f = 0; f < std::size(kTagFilters); ++f) {
      if (!tags_[f].keys.empty() || request_.*kTagFilters[f])
        request_.*kTagFilters[f] = tags_[f].lists();
    }
    return request_;
  }

 private:
  static void EndList(KeyListViews& lists, Keys last) {
    if (lists.starts.empty()) lists.starts.push_back(0);
    lists.keys.insert(lists.keys.end(), last.begin(), last.end());
    lists.starts.push_back(lists.keys.size());
  }

  SearchRequest request_;
  std::vector<float> queries_;
  std::vector<Key> own_;
  KeyListViews exclude_, tags_[std::size(kTagFilters)];
};

}  // namespace

absl::Status CombiningStore::Dispatch(calls::Any call, const Threads& threads) {
  if (const auto search = std::get_if<calls::Search*>(&call);
      search != nullptr && IsWorthCombining((*search)->request))
    return Search(**search, threads);
  return std::visit([&](auto* chosen) { return store_.Run(*chosen, threads); },
                    call);
}

bool CombiningStore::IsWorthCombining(const SearchRequest& request) const {
  size_t filter_keys = request.exclude.keys.size() + request.deny.size();
  for (const auto filter : kTagFilters)
    filter_keys += request.*filter ? (request.*filter)->keys.size() : 0;
  return request.recall == 1 && !request.temperature && !request.allow &&
         !request.among && request.k <= kMostSharedK &&
         filter_keys <= kMostFilterKeys && !request.queries.empty() &&
         request.queries.size() <= kMostOwnQueries * dim_ &&
         store_.value_count() >= least_values_ &&
         FiniteMagnitude("inputs", request.queries, dim_).ok();
}

absl::Status CombiningStore::Search(const calls::Search& call,
                                    const Threads& threads) {
  Waiter own = {call};
  absl::ReleasableMutexLock lock(mutex_);
  waiting_.push_back(&own);
  const auto may_go = [&] { return own.taken ? own.released : !scanning_; };
  mutex_.Await(absl::Condition(&may_go));
  if (own.taken) {
    lock.Release();
    // If the shared scan failed, each search meets its own error.
    return own.answered ? absl::OkStatus()
                        : store_.Run(calls::Search(call), threads);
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
  CARLS_RETURN_IF_ERROR(Scan(batch, threads.With(nullptr)));
  for (Waiter* waiter : batch) waiter->answered = true;
  combined_ += batch.size();
  return absl::OkStatus();
}

std::vector<CombiningStore::Waiter*> CombiningStore::TakeBatch(Waiter& leader) {
  waiting_.remove(&leader);
  std::vector<Waiter*> batch = {&leader};
  batch.reserve(kMostSharedQueries);  // Nothing throws once a waiter is taken.
  const SearchRequest& first = leader.call.request;
  size_t queries = first.exclude.size();
  waiting_.remove_if([&](Waiter* waiter) {
    const SearchRequest& other = waiter->call.request;
    if (other.cosine != first.cosine || other.popular != first.popular ||
        other.own.empty() != first.own.empty() ||
        other.reads_own != first.reads_own ||
        other.with_any_tag.has_value() != first.with_any_tag.has_value() ||
        queries + other.exclude.size() > kMostSharedQueries)
      return false;
    queries += other.exclude.size();
    batch.push_back(waiter);
    return waiter->taken = true;
  });
  return batch;
}

absl::Status CombiningStore::Scan(const std::vector<Waiter*>& batch,
                                  const Threads& threads) {
  JoinedRequest joined;
  // Each query's search, and where its results start there.
  std::vector<std::pair<const calls::Search*, size_t>> owners;
  for (const Waiter* waiter : batch) {
    const SearchRequest& own = waiter->call.request;
    joined.Append(own);
    for (size_t q = 0; q < own.exclude.size(); ++q)
      owners.emplace_back(&waiter->call, q * own.k);
  }
  const SearchRequest& request = joined.Finish();
  const size_t k = request.k;
  const Buffer<float> scores(owners.size() * k);
  const auto pass_on = [&](size_t place, Key key) {
    const auto [call, start] = owners[place / k];
    if (place % k < call->request.k) call->keys(start + place % k, key);
  };
  CARLS_RETURN_IF_ERROR(
      store_.Run(calls::Search{request, pass_on, scores.span()}, threads));
  for (size_t q = 0; q < owners.size(); ++q) {
    const auto [call, start] = owners[q];
    std::copy_n(&scores[q * k], call->request.k, &call->scores[start]);
  }
  return absl::OkStatus();
}

}  // namespace carls
