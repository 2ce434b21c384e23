#include "kernels/search/probes.h"

#include <algorithm>
#include <utility>

namespace carls {

Probes::Probes(const Ranking& ranking, const Cells& cells,
               const Outlook& outlook, Queries queries, float recall,
               size_t parts, const Threads& threads)
    : cells_(cells),
      outlook_(outlook),
      parts_(parts),
      products_(outlook.Multiply(queries, room_)),
      scanner_(ranking, queries, threads, false),
      scratch_(outlook.size()),
      counts_(outlook.size()) {
  for (uint32_t q : scanner_.all())
    routes_.emplace_back(ranking, outlook, *queries[q], products_[q]);
  MakeRound();
  for (uint32_t q : scanner_.all()) {
    scanner_.shortlist(q).Raise();
    kinds_.push_back(outlook.KindOf(*queries[q], recall, products_[q],
                                    scanner_.shortlist(q).threshold()));
  }
}

bool Probes::MakeRound() {
  std::vector<absl::Span<const int32_t>> wanted(routes_.size());
  std::vector<uint32_t> numbers;
  size_t total = 0;
  for (uint32_t q : scanner_.all()) {
    total +=
        (wanted[q] = routes_[q].Next(scanner_.shortlist(q), scratch_)).size();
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
    const Cell& cell = outlook_.cell(number);
    visits.push_back({&cell, 0, cell.size, {&queries[total], counts_[number]}});
    total += std::exchange(counts_[number], total);
  }
  for (uint32_t q : scanner_.all()) {
    for (int32_t cell : wanted[q]) queries[counts_[cell]++] = q;
  }
  for (uint32_t number : numbers) counts_[number] = 0;
  scanner_.ScanInParts(cells_, visits, parts_);
  return !visits.empty();
}

void InBlocks(const Ranking& ranking, const Outlook& outlook, Queries queries,
              const Threads& threads,
              absl::FunctionRef<void(Queries, size_t)> work) {
  // The larger a block, the more queries share the reading of each cell.
  constexpr size_t kMostQueries = 512, kMostProducts = 1 << 22,
                   kMostListed = 1 << 18;
  const size_t most = std::clamp<size_t>(
      std::min(kMostProducts / outlook.size(), kMostListed / ranking.k), 1,
      kMostQueries);
  const size_t blocks = std::min(
      queries.size(), RoundUp(CeilDiv(queries.size(), most), threads.count()));
  threads.For(blocks, 1, [&](size_t block, size_t) {
    work(PartOf(queries, block, blocks), threads.count() / blocks);
  });
}

}  // namespace carls
