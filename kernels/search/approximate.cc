#include "kernels/search/approximate.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "kernels/base/random.h"
#include "kernels/scan/exact.h"
#include "kernels/scan/scanner.h"
#include "kernels/search/route.h"

namespace carls {
namespace {

using Answers = absl::flat_hash_map<const Query*, std::vector<Scored>>;

// The searches of a block of queries, on up to `parts` threads. The queries
// that want a cell in one round share the reading of it.
class Probes {
 public:
  // Makes the first round, which tells of what kind each query is.
  Probes(const Probing& probing, Queries queries, size_t parts)
      : probing_(probing),
        parts_(parts),
        scanner_(probing.ranking, queries, probing.threads, false),
        scratch_(probing.outlook.size()),
        counts_(probing.outlook.size()) {
    const Outlook& outlook = probing.outlook;
    for (const Products& products : outlook.Multiply(queries, products_))
      routes_.emplace_back(probing.ranking, outlook, products);
    MakeRound();
    for (uint32_t q : scanner_.all()) {
      scanner_.shortlist(q).Raise();
      kinds_.push_back(outlook.KindOf(routes_[q].products(), probing.recall,
                                      scanner_.shortlist(q).threshold()));
    }
  }

  // Answers the queries that the evidence vouches for. It reports every query's
  // verdict to `judged`.
  void Search(
      Answer answer,
      absl::FunctionRef<void(const Query*, const Evidence::Verdict&)> judged) {
    const Queries queries = scanner_.queries();
    std::vector<size_t> probed;
    double doubts = 0;
    for (size_t q = 0; q < queries.size(); ++q) {
      const Evidence::Verdict verdict =
          evidence_.Judge(kinds_[q], queries.size());
      judged(queries[q], verdict);
      if (verdict.action != verdict.kProbe) continue;
      probed.push_back(q);
      routes_[q].Proceed(verdict.step, kinds_[q].most_on_rim);
      doubts += verdict.doubt;
    }
    if (probed.empty()) return;
    Finish();
    for (size_t q : probed) answer(*queries[q], scanner_.shortlist(q).Finish());
    evidence_.Earn(scanner_.work() * doubts / probed.size());
  }

  // Records what the exact answers foretell of a search. Then it searches as
  // for any other query, to see how that holds.
  void Learn(const Answers& answers) {
    const Queries queries = scanner_.queries();
    const size_t k = probing_.ranking.k;
    std::vector<Audit> outcomes;
    for (size_t q = 0; q < queries.size(); ++q) {
      const std::vector<Scored>& best = answers.at(queries[q]);
      const auto is_noticed = [&](RowId row) {
        return scanner_.Notices(probing_.cells, q, row,
                                best.back().score / queries[q]->unit);
      };
      const Audit audit = probing_.outlook.AuditOf(
          routes_[q].products(), routes_[q].visited(), best, is_noticed);
      evidence_.Record(kinds_[q], audit);
      outcomes.push_back(audit.Outcomes(kinds_[q].most_on_rim));
    }
    std::vector<std::pair<size_t, float>> foretold;
    for (size_t q = 0; q < queries.size(); ++q) {
      const int step = evidence_.UsualStep(kinds_[q]);
      if (step == kCautionSteps || answers.at(queries[q]).size() < k) continue;
      routes_[q].Proceed(step, kinds_[q].most_on_rim);
      foretold.emplace_back(q, std::max(1 - outcomes[q].found[step], 0.0f));
    }
    Finish();
    for (const auto& [q, missed] : foretold) {
      const double last = answers.at(queries[q]).back().score;
      const absl::Span<const Scored> best = scanner_.shortlist(q).Finish();
      const float found =
          std::count_if(best.begin(), best.end(),
                        [&](Scored scored) { return scored.score >= last; });
      evidence_.Check(kinds_[q], missed, 1 - found / k);
    }
  }

 private:
  void Finish() {
    while (MakeRound()) {
    }
  }

  // Returns whether any query went on.
  bool MakeRound() {
    std::vector<absl::Span<const int32_t>> wanted(routes_.size());
    std::vector<uint32_t> numbers;
    size_t total = 0, rows = 0;
    for (uint32_t q : scanner_.all()) {
      wanted[q] = routes_[q].Next(scanner_.shortlist(q), scratch_);
      total += wanted[q].size();
      for (int32_t cell : wanted[q]) {
        if (counts_[cell]++ == 0) numbers.push_back(cell);
      }
    }
    // Each cell's count becomes the place of its next query.
    std::vector<uint32_t> queries(total);
    std::vector<Visit> visits;
    visits.reserve(numbers.size());
    total = 0;
    for (uint32_t number : numbers) {
      const Cell& cell = probing_.outlook.cell(number);
      rows += cell.size;
      visits.push_back(
          {&cell, 0, cell.size, {&queries[total], counts_[number]}});
      total += std::exchange(counts_[number], total);
    }
    for (uint32_t q : scanner_.all()) {
      for (int32_t cell : wanted[q]) queries[counts_[cell]++] = q;
    }
    for (uint32_t number : numbers) counts_[number] = 0;

    constexpr size_t kLeastPartBytes = 1 << 20;
    const size_t parts =
        std::min({parts_, visits.size(),
                  rows * probing_.ranking.rows.dim() / kLeastPartBytes});
    const auto scan = [&](Scanner& own, size_t part) {
      own.Scan(probing_.cells, PartOf(absl::MakeSpan(visits), part, parts));
    };
    parts > 1 ? scanner_.InParts(parts, scan)
              : scanner_.Scan(probing_.cells, visits);
    return !visits.empty();
  }

  const Probing& probing_;
  Evidence& evidence_ = probing_.evidence;
  const size_t parts_;
  Buffer<float> products_;
  Scanner scanner_;
  std::vector<Route> routes_;
  std::vector<Evidence::Kind> kinds_;
  Route::Scratch scratch_;
  std::vector<uint32_t> counts_;  // For each cell. Zeros between rounds.
};

// Calls `work` for blocks of the queries, after their first round.
void InBlocks(const Probing& probing, Queries queries,
              absl::FunctionRef<void(Probes&)> work) {
  const Threads& threads = probing.threads;
  // The larger a block, the more queries share the reading of each cell.
  constexpr size_t kMostQueries = 512, kMostProducts = 1 << 22,
                   kMostListed = 1 << 18;
  const size_t most =
      std::clamp<size_t>(std::min(kMostProducts / probing.outlook.size(),
                                  kMostListed / probing.ranking.k),
                         1, kMostQueries);
  const size_t blocks = std::min(
      queries.size(), RoundUp(CeilDiv(queries.size(), most), threads.count()));
  threads.For(blocks, 1, [&](size_t block, size_t) {
    Probes probes(probing, PartOf(queries, block, blocks),
                  threads.count() / blocks);
    work(probes);
  });
}

// Answers the queries exactly, and adds what that shows to the evidence.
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
  InBlocks(probing, queries, [&](Probes& probes) { probes.Learn(answers); });
}

}  // namespace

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
  absl::Mutex mutex;  // Guards these and `audited` while blocks are probed.
  std::vector<const Query*> scanned;
  double missed = 0;
  const auto judged = [&](const Query* query,
                          const Evidence::Verdict& verdict) {
    absl::MutexLock lock(mutex);
    if (verdict.action == verdict.kAudit) audited.push_back(query);
    if (verdict.action == verdict.kScan) scanned.push_back(query);
    missed += 1 - verdict.recall;
  };
  while (!audited.empty() || !others.empty()) {
    // What these audits show may spare the other queries theirs.
    constexpr size_t kAuditsAtOnce = 256;
    const size_t count = std::min(audited.size(), kAuditsAtOnce);
    AuditQueries(probing, Queries(audited).first(count), answer);
    others.insert(others.end(), audited.begin() + count, audited.end());
    audited.clear();
    InBlocks(probing, others,
             [&](Probes& probes) { probes.Search(answer, judged); });
    others.clear();
  }
  if (scanned.empty()) return missed;
  const double work = ScanCells(probing.ranking, probing.cells, scanned, answer,
                                probing.threads);
  probing.evidence.Earn(kAuditShare * work);
  return missed;
}

}  // namespace carls
