#include "kernels/search/approximate.h"

#include <algorithm>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "kernels/base/random.h"
#include "kernels/scan/exact.h"
#include "kernels/search/audit.h"

namespace carls {

bool FollowsCells(const Ranking& ranking, const Cells& cells,
                  const Filter& filter) {
  if (filter.passes_all()) return false;
  // How many pass of the rows that share a cell with one that does.
  constexpr size_t kSamples = 16, kMates = 32, kMostTries = 1 << 14;
  const size_t rows =
      std::min<size_t>(ranking.rows_in_cells(), ranking.rows.size());
  std::vector<RowId> samples;
  Random random(0);
  {
    const Instant::Reader reader(ranking.rows);
    for (size_t i = 0; i < kMostTries && samples.size() < kSamples; ++i) {
      const RowId row = random.Bits() % rows;
      if (ranking.Admits(filter, row)) samples.push_back(row);
    }
  }
  double mates = 0, passed = 0;
  for (RowId row : samples) {
    const auto pin = cells.Pin(Cells::BlocksOf(cells.CellOf(row), 0, kMates));
    const Instant::Reader reader(ranking.rows);
    simd::Tile tile;
    cells.CutTile(cells.CellOf(row), 0, kMates, tile);
    for (size_t mate = 0; mate < tile.rows; ++mate) {
      mates += tile.id(mate) != row;
      passed += tile.id(mate) != row && ranking.Admits(filter, tile.id(mate));
    }
  }
  const double share = filter.share();
  return passed > mates * (share + (1 - share) / 8);
}

double ProbeCells(const Probing& probing, std::vector<const Query*> audited,
                  std::vector<const Query*> others, Answer answer) {
  Evidence& evidence = probing.evidence;
  absl::Mutex mutex;  // Guards these and `audited` while blocks are probed.
  std::vector<const Query*> scanned;
  double missed = 0;
  // Answers the queries that the evidence vouches for, and sets the rest aside.
  const auto probe = [&](Probes& probes) {
    const Queries queries = probes.queries();
    std::vector<size_t> probed;
    double doubts = 0;
    for (size_t q = 0; q < queries.size(); ++q) {
      const Evidence::Verdict verdict =
          evidence.Judge(probes.kind(q), queries.size());
      absl::MutexLock lock(mutex);
      if (verdict.action != verdict.kProbe) {
        (verdict.action == verdict.kAudit ? audited : scanned)
            .push_back(queries[q]);
        continue;
      }
      probed.push_back(q);
      probes.SetStep(q, verdict.step);
      doubts += verdict.doubt;
      missed += 1 - verdict.recall;
    }
    if (probed.empty()) return;

    probes.Finish();
    for (size_t q : probed)
      answer(*queries[q], probes.scanner().shortlist(q).Finish());
    evidence.Earn(probes.scanner().work() * doubts / probed.size());
  };

  while (!audited.empty() || !others.empty()) {
    // What these audits show may spare the other queries theirs.
    constexpr size_t kAuditsAtOnce = 256;
    const size_t count = std::min(audited.size(), kAuditsAtOnce);
    AuditQueries(probing, Queries(audited).first(count), answer);
    others.insert(others.end(), audited.begin() + count, audited.end());
    audited.clear();
    InBlocks(probing, others, probe);
    others.clear();
  }
  if (!scanned.empty())
    evidence.Earn(kAuditShare * ScanCells(probing.ranking, probing.cells,
                                          scanned, answer, probing.threads));
  return missed;
}

}  // namespace carls
