#include "kernels/search/audit.h"

#include <algorithm>
#include <map>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "kernels/search/exact.h"
#include "kernels/search/follow.h"

namespace carls {
namespace {

// What the exact answer to a query foretells of a search.
struct Forecast {
  Evidence::Kind kind;
  Audit outcomes;
  double last_score;
};

class Auditor {
 public:
  Auditor(const Ranking& ranking, const Cells& cells, const Outlook& outlook,
          Evidence& evidence, const Threads& threads)
      : ranking_(ranking),
        cells_(cells),
        outlook_(outlook),
        evidence_(evidence),
        threads_(threads) {}

  // For many threads at once.
  void Record(const Query& query, float recall, absl::Span<const Scored> best) {
    const Query* const only[] = {&query};
    Buffer<float> room;
    const Products products = outlook_.Multiply(only, room)[0];
    Scanner scanner(ranking_, only, threads_, false);
    const Evidence::Kind kind = outlook_.KindOf(query, recall, products);
    const Audit audit = outlook_.AuditOf(query, products, best, [&](RowId row) {
      return scanner.Notices(cells_, row, best.back().score / query.unit);
    });
    evidence_.Record(kind, audit);
    if (best.size() < ranking_.k) return;
    absl::MutexLock lock(mutex_);
    forecasts_.insert(
        {&query, {kind, audit.Outcomes(kind.most_on_rim), best.back().score}});
  }

  // Searches for recorded queries as for any other, to see how the forecasts
  // hold.
  void Check(Queries queries, size_t parts) const {
    Buffer<float> room;
    const std::vector<Products> products = outlook_.Multiply(queries, room);
    std::vector<const Query*> probed;
    std::vector<Route> routes;
    std::vector<float> foretold;
    for (size_t q = 0; q < queries.size(); ++q) {
      if (forecasts_.count(queries[q]) == 0) continue;
      const Forecast& forecast = forecasts_.at(queries[q]);
      const int step = evidence_.UsualStep(forecast.kind);
      if (step == kCautionSteps) continue;
      probed.push_back(queries[q]);
      routes.emplace_back(ranking_, outlook_, *queries[q], products[q], step,
                          forecast.kind.most_on_rim);
      foretold.push_back(std::max(1 - forecast.outcomes.found[step], 0.0f));
    }
    Scanner scanner(ranking_, probed, threads_, false);
    Follow(cells_, outlook_, routes, scanner, parts);
    for (uint32_t q : scanner.all()) {
      const Forecast& forecast = forecasts_.at(probed[q]);
      const absl::Span<const Scored> best = scanner.shortlist(q).Finish();
      const float found = std::count_if(
          best.begin(), best.end(),
          [&](Scored scored) { return scored.score >= forecast.last_score; });
      evidence_.Compare(forecast.kind, foretold[q], 1 - found / ranking_.k);
    }
  }

 private:
  const Ranking& ranking_;
  const Cells& cells_;
  const Outlook& outlook_;
  Evidence& evidence_;
  const Threads& threads_;
  absl::Mutex mutex_;
  std::map<const Query*, Forecast> forecasts_;
};

}  // namespace

void AuditQueries(const Ranking& ranking, const Cells& cells,
                  const Outlook& outlook, Evidence& evidence, float recall,
                  Queries queries, Answer answer, const Threads& threads) {
  if (queries.empty()) return;
  Auditor auditor(ranking, cells, outlook, evidence, threads);
  const auto record = [&](const Query& query, absl::Span<const Scored> best) {
    auditor.Record(query, recall, best);
    answer(query, best);
  };
  evidence.NoteCost(ScanCells(ranking, cells, queries, record, threads) /
                    (queries.size() + kReadingCost));
  InBlocks(ranking, outlook, queries, threads,
           [&](Queries block, size_t parts) { auditor.Check(block, parts); });
}

}  // namespace carls
