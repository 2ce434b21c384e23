#include "kernels/search/probes.h"

#include <algorithm>
#include <utility>

namespace carls {

Probes::Probes(const Probing& probing, Queries queries, size_t parts)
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

bool Probes::MakeRound() {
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
    visits.push_back({&cell, 0, cell.size, {&queries[total], counts_[number]}});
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

}  // namespace carls
