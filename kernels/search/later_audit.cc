#include "kernels/search/later_audit.h"

#include <deque>
#include <memory>
#include <vector>

namespace carls {

bool IsAuditedLater(const SearchRequest& request, const Threads& threads) {
  // In a batch, audits share their reading, and all threads are at work.
  constexpr size_t kMostQueries = 8;
  return threads.count() > 1 && request.query_count() <= kMostQueries;
}

void AuditLater(const Searched& table, const SearchRequest& request,
                const Ranking& ranking, const Query& query,
                const Threads& threads) {
  // A request for this query alone, with all that it refers to.
  struct Copy {
    std::vector<float> values;
    std::deque<OwnedKeys> keys;
    std::deque<std::vector<int64_t>> starts;
    SearchRequest request;
  };
  const auto copy = std::make_shared<Copy>();
  copy->values = query.values;
  SearchRequest& later = copy->request;
  later = {copy->values, request.k, ranking.cosine};
  if (ranking.temperature > 0) later.loss_temperature = ranking.temperature;
  for (float& value : copy->values)
    value *= query.unit * later.loss_temperature.value_or(1);
  later.recall = request.recall;
  later.is_audit = true;
  const auto keep = [&](Keys keys) {
    copy->starts.push_back({0, static_cast<int64_t>(keys.size())});
    return KeyLists{copy->keys.emplace_back(keys).keys(), copy->starts.back()};
  };
  if (!request.own.empty())
    later.own = keep(request.own.subspan(query.number, 1)).keys;
  for (const FilterKind& kind : kFilterKinds) {
    if (const std::optional<KeyLists>& lists = request.filters.*kind.lists)
      later.filters.*kind.lists = keep((*lists)[query.number]);
  }
  table.auditor.Start(threads, [table, copy](const Threads& own) {
    std::vector<float> scores(copy->request.k);
    const KeySink ignore = [](size_t, Key) {};
    Search(table, copy->request, ignore, absl::MakeSpan(scores), own);
  });
}

}  // namespace carls
