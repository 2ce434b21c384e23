#include "kernels/search/audit.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "kernels/scan/exact.h"

namespace carls {
namespace {

using Answers = absl::flat_hash_map<const Query*, std::vector<Scored>>;

// Records what the exact answers foretell of a search. Then it searches as for
// any other query, to see how that holds.
void Learn(const Probing& probing, const Answers& answers, Probes& probes) {
  Evidence& evidence = probing.evidence;
  const Queries queries = probes.queries();
  const size_t k = probing.ranking.k;
  std::vector<Audit> outcomes;
  for (size_t q = 0; q < queries.size(); ++q) {
    const std::vector<Scored>& best = answers.at(queries[q]);
    const auto is_noticed = [&](RowId row) {
      return probes.scanner().Notices(probing.cells, q, row,
                                      best.back().score / queries[q]->unit);
    };
    const Route& route = probes.route(q);
    const Audit audit = probing.outlook.AuditOf(
        route.products(), route.visited(), best, is_noticed);
    evidence.Record(probes.kind(q), audit);
    outcomes.push_back(audit.Outcomes(probes.kind(q).most_on_rim));
  }
  std::vector<std::pair<size_t, float>> foretold;
  for (size_t q = 0; q < queries.size(); ++q) {
    const int step = evidence.UsualStep(probes.kind(q));
    if (step == kCautionSteps || answers.at(queries[q]).size() < k) continue;
    probes.SetStep(q, step);
    foretold.emplace_back(q, std::max(1 - outcomes[q].found[step], 0.0f));
  }
  probes.Finish();
  for (const auto& [q, missed] : foretold) {
    const double last = answers.at(queries[q]).back().score;
    const absl::Span<const Scored> best =
        probes.scanner().shortlist(q).Finish();
    const float found =
        std::count_if(best.begin(), best.end(),
                      [&](Scored scored) { return scored.score >= last; });
    evidence.Check(probes.kind(q), missed, 1 - found / k);
  }
}

}  // namespace

void AuditQueries(const Probing& probing, Queries queries, Answer answer) {
  if (queries.empty()) return;
  Answers answers;
  for (const Query* query : queries) answers[query];
  const auto record = [&](const Query& query, absl::Span<const Scored> best) {
    answers.at(&query).assign(best.begin(), best.end());
    answer(query, best);
  };
  const double work = ScanCells(probing.ranking, probing.cells, queries, record,
                                probing.threads);
  probing.evidence.NoteCost(work / (queries.size() + kReadingCost));
  InBlocks(probing, queries,
           [&](Probes& probes) { Learn(probing, answers, probes); });
}

}  // namespace carls
