// Exact searches, for queries that are not zero.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <vector>

#include "absl/types/span.h"
#include "kernels/base/memory.h"
#include "kernels/base/threads.h"
#include "kernels/index/cells.h"
#include "kernels/scan/query.h"
#include "kernels/scan/scanner.h"

namespace carls {

// From so many queries on, it pays to code a list's rows for them.
inline constexpr size_t kQueriesToCode = 24;

// How the pairs of a query and a row are divided between tasks.
struct Plan {
  size_t block_queries;
  size_t parts;
};

// Dividing the queries is best, as each then keeps one shortlist. With few of
// them a large table is bound by memory, so each thread reads a part of it.
inline Plan MakePlan(size_t queries, size_t bytes, size_t k, size_t threads) {
  constexpr size_t kMostQueries = 128;
  constexpr size_t kQueriesToPayForMemory = 32;
  constexpr size_t kCachedBytes = 4 << 20;
  constexpr size_t kMostListed = 1 << 20;
  constexpr size_t kLeastTaskBytes = 1 << 19;
  threads = std::clamp<size_t>(bytes * queries / kLeastTaskBytes, 1, threads);
  size_t blocks =
      CeilDiv(queries, std::clamp<size_t>(kMostListed / k, 1, kMostQueries));
  if (queries >=
      threads * (bytes <= kCachedBytes ? 1 : kQueriesToPayForMemory)) {
    blocks = RoundUp(blocks, threads);
  }
  return {CeilDiv(queries, blocks), CeilDiv(threads, blocks)};
}

// Calls scan(scanner, part, parts) for each part of each block of queries.
template <class Scan>
double InParts(const Ranking& ranking, size_t bytes, Queries queries,
               Answer answer, const Threads& threads, const Scan& scan) {
  if (queries.empty()) return 0;
  const Plan plan = MakePlan(queries.size(), bytes, ranking.k, threads.count());
  std::atomic<int64_t> work = 0;
  threads.For(
      queries.size(), plan.block_queries, [&](size_t first, size_t last) {
        Scanner block(ranking, queries.subspan(first, last - first), threads);
        block.InParts(plan.parts, [&](Scanner& own, size_t part) {
          scan(own, part, plan.parts);
        });
        work += block.work();
        for (uint32_t q : block.all())
          answer(*queries[first + q], block.shortlist(q).Finish());
      });
  return work;
}

// One part's share of a band's rows.
inline std::vector<Visit> VisitsOf(const Band& band, size_t part, size_t parts,
                                   absl::Span<const uint32_t> queries) {
  const size_t begin = band.size * part / parts;
  const size_t end = band.size * (part + 1) / parts;
  std::vector<Visit> visits;
  size_t before = 0;
  for (const std::unique_ptr<Cell>& cell : band.cells) {
    const auto inside = [&](size_t place) -> uint32_t {
      return std::min<size_t>(
          RoundUp(place - std::min(place, before), simd::kBlockRows),
          cell->size);
    };
    if (inside(begin) < inside(end))
      visits.push_back({cell.get(), inside(begin), inside(end), queries});
    before += cell->size;
  }
  return visits;
}

// Over all rows of `cells`. Returns the work done, as Scanner counts it.
inline double ScanCells(const Ranking& ranking, const Cells& cells,
                        Queries queries, Answer answer,
                        const Threads& threads) {
  const auto scan = [&](Scanner& scanner, size_t part, size_t parts) {
    std::vector<uint32_t> active(scanner.all().begin(), scanner.all().end());
    size_t rows_before = 0;
    for (const auto& [level, own] : cells.bands()) {
      const Band& band = own;
      // A threshold that is up to date may spare a whole band.
      const bool raise = !ranking.cosine && band.size > 64 * ranking.k &&
                         2 * band.size > rows_before;
      const auto is_done = [&](uint32_t q) {
        if (raise) scanner.shortlist(q).Raise();
        // A later band may have higher biases.
        return ranking.temperature == 0 &&
               !scanner.IsInReach(q, band, band.most / band.unit);
      };
      active.erase(std::remove_if(active.begin(), active.end(), is_done),
                   active.end());
      if (active.empty()) return;
      scanner.Scan(cells, VisitsOf(band, part, parts, active));
      rows_before += band.size;
    }
  };
  return InParts(ranking, cells.bytes(), queries, answer, threads, scan);
}

// Over these distinct rows.
inline void ScanList(const Ranking& ranking, absl::Span<const RowId> rows,
                     Queries queries, Answer answer, const Threads& threads) {
  const size_t dim = ranking.rows.dim();
  if (queries.size() >= kQueriesToCode && rows.size() > 8 * ranking.k + 256 &&
      Succeeds([&] { CheckMemory(rows.size() * (dim + 64.0), ""); })) {
    Cells cells(ranking.rows, {}, false);
    cells.Insert(rows, threads);
    ScanCells(ranking, cells, queries, answer, threads);
    return;
  }
  InParts(ranking, rows.size() * dim * sizeof(float), queries, answer, threads,
          [&](Scanner& scanner, size_t part, size_t parts) {
            scanner.ScoreAll(PartOf(rows, part, parts));
          });
}

// Whether ScanList is faster than ScanCells for so many queries with this
// filter.
inline bool IsBetterListed(const Ranking& ranking, const Filter& filter,
                           size_t queries, bool approximate) {
  if (filter.share() > 0.25) return false;
  // In about nanoseconds. The fewer rows pass, the further a search that skips
  // rows must go. It shares less of its reading in a batch than a scan does.
  const double rows = ranking.rows.size();
  const double each =
      queries < kQueriesToCode ? 20 + 4.0 * queries : 90.0 + queries;
  const double probed = 50.0 * std::min<size_t>(queries, 6) /
                        std::sqrt(filter.share() * rows + 1);
  const double visited = approximate ? std::min(1.0, probed) : 1;
  return 3.0 * filter.listing_cost() + each * filter.share() * rows <=
         visited * rows * (kReadingCost + queries);
}

}  // namespace carls
