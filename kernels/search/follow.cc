#include "kernels/search/follow.h"

#include <algorithm>
#include <utility>

namespace carls {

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
