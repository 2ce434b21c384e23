#include "kernels/search/later_audit.h"

#include <deque>

namespace carls {
namespace {

// A request for one query, with all that it refers to.
class OwnedRequest {
 public:
  OwnedRequest(const SearchRequest& given, const Ranking& ranking,
               const Query& query)
      : values_(query.values), request_{values_, given.k, ranking.cosine} {
    if (ranking.temperature > 0)
      request_.loss_temperature = ranking.temperature;
    for (float& value : values_)
      value *= query.unit * request_.loss_temperature.value_or(1);
    request_.recall = given.recall;
    request_.is_audit = true;
    if (!given.own.empty())
      request_.own = Copy(given.own.subspan(query.number, 1)).keys;
    for (const FilterKind& kind : kFilterKinds) {
      if (const std::optional<KeyLists>& lists = given.filters.*kind.lists)
        request_.filters.*kind.lists = Copy((*lists)[query.number]);
    }
  }

  const SearchRequest& request() const { return request_; }

 private:
  struct List {
    OwnedKeys keys;
    int64_t starts[2];
  };

  KeyLists Copy(Keys keys) {
    const List& list = lists_.emplace_back(
        List{OwnedKeys(keys), {0, static_cast<int64_t>(keys.size())}});
    return {list.keys.keys(), list.starts};
  }

  std::vector<float> values_;
  std::deque<List> lists_;
  SearchRequest request_;
};

}  // namespace

bool IsAuditedLater(const SearchRequest& request, const Threads& threads) {
  // In a batch, audits share their reading, and all threads are at work.
  constexpr size_t kMostQueries = 8;
  return threads.count() > 1 && request.query_count() <= kMostQueries;
}

void AuditLater(const Searched& table, const SearchRequest& request,
                const Ranking& ranking, const Query& query,
                const Threads& threads) {
  const auto copy = std::make_shared<OwnedRequest>(request, ranking, query);
  table.auditor.Start(threads, [table, copy](const Threads& own) {
    std::vector<float> scores(copy->request().k);
    Search(
        table, copy->request(), [](size_t, Key) {}, absl::MakeSpan(scores),
        own);
  });
}

}  // namespace carls
