#include "kernels/search/probe.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "kernels/base/memory.h"
#include "kernels/search/exact.h"
#include "kernels/search/outlook.h"
#include "kernels/search/route.h"
#include "kernels/search/scanner.h"

namespace carls {
namespace {

// Follows each query's route. The queries that want a cell in one round share
// the reading of it.
void Follow(const Cells& cells, const Outlook& outlook,
            std::vector<Route>& routes, Scanner& scanner, size_t parts) {
  Route::Scratch scratch(outlook.size());
  std::vector<absl::Span<const int32_t>> wanted(routes.size());
  std::vector<uint32_t> counts(outlook.size()), numbers, queries;
  std::vector<Visit> visits;
  do {
    numbers.clear();
    size_t total = 0;
    for (uint32_t q : scanner.all()) {
      total +=
          (wanted[q] = routes[q].Next(scanner.shortlist(q), scratch)).size();
      for (int32_t cell : wanted[q]) {
        if (counts[cell]++ == 0) numbers.push_back(cell);
      }
    }
    // Each cell's count becomes the place of its next query.
    queries.resize(total);
    visits.clear();
    total = 0;
    for (uint32_t number : numbers) {
      const Cell& cell = outlook.cell(number);
      visits.push_back(
          {&cell, 0, cell.size, {&queries[total], counts[number]}});
      total += std::exchange(counts[number], total);
    }
    for (uint32_t q : scanner.all()) {
      for (int32_t cell : wanted[q]) queries[counts[cell]++] = q;
    }
    for (uint32_t number : numbers) counts[number] = 0;
    scanner.ScanInParts(cells, visits, parts);
  } while (!visits.empty());
}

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

  double Run(Queries queries) {
    // The queries that are due an audit are spread over the batch.
    const size_t due = evidence_.TakeAudits(queries.size());
    std::vector<const Query*> left;
    for (size_t i = 0; i < queries.size(); ++i)
      (i * due % queries.size() < due ? audited_ : left).push_back(queries[i]);
    do {
      ProbeInBlocks(left);
      // What these audits show may spare the other queries theirs.
      constexpr size_t kAuditsAtOnce = 256;
      const size_t count = std::min(audited_.size(), kAuditsAtOnce);
      AuditAll(absl::MakeSpan(audited_).first(count));
      left.assign(audited_.begin() + count, audited_.end());
      audited_.clear();
    } while (!left.empty());
    evidence_.Earn(kAuditShare *
                   ScanCells(ranking_, cells_, scanned_, answer_, threads_));
    return queries.size() - missed_;
  }

 private:
  void AuditAll(Queries queries) {
    if (queries.empty()) return;
    const auto record = [&](const Query& query, absl::Span<const Scored> best) {
      const Buffer<float> products = outlook_.Products({&query});
      evidence_.Record(outlook_.KindOf(query, recall_, products.data()),
                       outlook_.AuditOf(query, products.data(), best));
      answer_(query, best);
    };
    evidence_.NoteCost(ScanCells(ranking_, cells_, queries, record, threads_) /
                       (queries.size() + kReadingCost));
  }

  // The larger a block, the more queries share the reading of each cell.
  void ProbeInBlocks(Queries queries) {
    if (queries.empty()) return;
    constexpr size_t kMostQueries = 512, kMostProducts = 1 << 22,
                     kMostListed = 1 << 18;
    const size_t most = std::clamp<size_t>(
        std::min(kMostProducts / outlook_.size(), kMostListed / ranking_.k), 1,
        kMostQueries);
    const size_t blocks =
        std::min(queries.size(),
                 RoundUp(CeilDiv(queries.size(), most), threads_.count()));
    threads_.For(blocks, 1, [&](size_t block, size_t) {
      Probe(PartOf(queries, block, blocks), threads_.count() / blocks);
    });
  }

  // Answers the queries that the evidence vouches for, and sets the rest aside.
  // It has `parts` threads.
  void Probe(Queries queries, size_t parts) {
    const Buffer<float> products = outlook_.Products(queries);
    std::vector<const Query*> probed;
    std::vector<Route> routes;
    double doubts = 0, missed = 0;
    for (size_t q = 0; q < queries.size(); ++q) {
      const Query& query = *queries[q];
      float* own = &products[q * outlook_.size()];
      const Evidence::Verdict verdict =
          evidence_.Judge(outlook_.KindOf(query, recall_, own));
      if (verdict.action != verdict.kProbe) {
        absl::MutexLock lock(mutex_);
        (verdict.action == verdict.kAudit ? audited_ : scanned_)
            .push_back(&query);
        continue;
      }
      probed.push_back(&query);
      routes.emplace_back(ranking_, outlook_, query, own, verdict.step,
                          recall_);
      doubts += verdict.doubt;
      missed += 1 - verdict.recall;
    }
    if (probed.empty()) return;

    Scanner scanner(ranking_, probed, threads_);
    Follow(cells_, outlook_, routes, scanner, parts);
    for (uint32_t q : scanner.all())
      answer_(*probed[q], scanner.shortlist(q).Finish());
    evidence_.Earn(scanner.work() * doubts / probed.size());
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

double ProbeCells(const Ranking& ranking, const Cells& cells,
                  Evidence& evidence, float recall, Queries queries,
                  Answer answer, const Threads& threads) {
  return Prober(ranking, cells, evidence, recall, answer, threads).Run(queries);
}

}  // namespace carls
