#include "kernels/search/approximate.h"

#include <algorithm>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "kernels/base/memory.h"
#include "kernels/base/random.h"
#include "kernels/scan/exact.h"
#include "kernels/search/audit.h"
#include "kernels/search/probes.h"

namespace carls {
namespace {

// One call of ProbeCells.
class Prober {
 public:
  Prober(const Ranking& ranking, const Cells& cells, Evidence& evidence,
         float recall, Answer answer, const Threads& threads)
      : ranking_(ranking),
        cells_(cells),
        outlook_(ranking, cells),
        evidence_(evidence),
        recall_(recall),
        answer_(answer),
        threads_(threads) {}

  double Run(Queries audited, Queries others) {
    audited_.assign(audited.begin(), audited.end());
    std::vector<const Query*> left(others.begin(), others.end());
    while (!audited_.empty() || !left.empty()) {
      // What these audits show may spare the other queries theirs.
      constexpr size_t kAuditsAtOnce = 256;
      const size_t count = std::min(audited_.size(), kAuditsAtOnce);
      AuditQueries(ranking_, cells_, outlook_, evidence_, recall_,
                   absl::MakeSpan(audited_).first(count), answer_, threads_);
      left.insert(left.end(), audited_.begin() + count, audited_.end());
      audited_.clear();
      InBlocks(ranking_, outlook_, left, threads_,
               [this](Queries block, size_t parts) { Probe(block, parts); });
      left.clear();
    }
    if (!scanned_.empty())
      evidence_.Earn(kAuditShare *
                     ScanCells(ranking_, cells_, scanned_, answer_, threads_));
    return missed_;
  }

 private:
  // Answers the queries that the evidence vouches for, and sets the rest aside.
  // It has `parts` threads.
  void Probe(Queries queries, size_t parts) {
    Probes probes(ranking_, cells_, outlook_, queries, recall_, parts,
                  threads_);
    std::vector<size_t> probed;
    double doubts = 0, missed = 0;
    for (size_t q = 0; q < queries.size(); ++q) {
      const Evidence::Verdict verdict =
          evidence_.Judge(probes.kind(q), queries.size());
      if (verdict.action != verdict.kProbe) {
        absl::MutexLock lock(mutex_);
        (verdict.action == verdict.kAudit ? audited_ : scanned_)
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
      answer_(*queries[q], probes.scanner().shortlist(q).Finish());
    evidence_.Earn(probes.scanner().work() * doubts / probed.size());
    absl::MutexLock lock(mutex_);
    missed_ += missed;
  }

  const Ranking& ranking_;
  const Cells& cells_;
  const Outlook outlook_;
  Evidence& evidence_;
  const float recall_;
  const Answer answer_;
  const Threads& threads_;

  // Guards these while blocks are probed.
  absl::Mutex mutex_;
  std::vector<const Query*> audited_, scanned_;
  double missed_ = 0;
};

}  // namespace

bool FollowsCells(const Ranking& ranking, const Cells& cells,
                  const Filter& filter) {
  if (filter.passes_all()) return false;
  // How many pass of the rows that share a cell with one that does.
  constexpr size_t kSamples = 16, kMates = 32, kMostTries = 1 << 14;
  const Instant::Reader reader(ranking.rows);
  const size_t rows =
      std::min<size_t>(ranking.rows_in_cells(), ranking.rows.size());
  Random random(0);
  double mates = 0, passed = 0;
  for (size_t i = 0, samples = 0; i < kMostTries && samples < kSamples; ++i) {
    const RowId row = random.Bits() % rows;
    if (!ranking.Admits(filter, row)) continue;
    ++samples;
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

double ProbeCells(const Ranking& ranking, const Cells& cells,
                  Evidence& evidence, float recall, Queries audited,
                  Queries others, Answer answer, const Threads& threads) {
  return Prober(ranking, cells, evidence, recall, answer, threads)
      .Run(audited, others);
}

}  // namespace carls
