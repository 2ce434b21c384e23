#include "kernels/table/search.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "kernels/table/float_mode.h"
#include "kernels/table/row_map.h"
#include "kernels/table/scanner.h"
#include "kernels/table/shortlist.h"
#include "kernels/table/status.h"

namespace carls {
namespace {

// How the pairs of a query and a row are divided between tasks.
struct Plan {
  size_t block_queries;
  size_t part_rows;
};

// Dividing the queries is best, as each then keeps one shortlist. With few of
// them a large table is bound by memory, so each thread reads a part of it.
Plan MakePlan(size_t queries, size_t rows, size_t dim, size_t k,
              size_t threads) {
  constexpr size_t kMostQueries = 128;
  constexpr size_t kQueriesToPayForMemory = 32;
  constexpr size_t kCachedBytes = 4 << 20;
  constexpr size_t kMostListed = 1 << 20;
  constexpr size_t kLeastTaskBytes = 1 << 19;
  const size_t bytes = rows * (dim + 16);
  threads = std::clamp<size_t>(bytes * queries / kLeastTaskBytes, 1, threads);
  size_t blocks =
      CeilDiv(queries, std::clamp<size_t>(kMostListed / k, 1, kMostQueries));
  if (queries >=
      threads * (bytes <= kCachedBytes ? 1 : kQueriesToPayForMemory)) {
    blocks = RoundUp(blocks, threads);
  }
  const size_t parts = CeilDiv(threads, blocks);
  return {CeilDiv(queries, blocks),
          RoundUp(CeilDiv(rows + 1, parts), simd::kBlockRows)};
}

std::vector<RowId> DistinctRows(const Buffer<RowId>& found) {
  RowMap seen;
  seen.Reset(found.size());
  std::vector<RowId> rows;
  for (RowId row : found) {
    if (row != kNoRow && seen.Insert(row)) rows.push_back(row);
  }
  return rows;
}

void WriteResult(absl::Span<const Shortlist::Scored> best, const Rows& rows,
                 Key padding, size_t first_place, KeySink keys,
                 absl::Span<float> scores) {
  constexpr size_t kAhead = 8;
  for (size_t i = 0; i < scores.size(); ++i) {
    if (i + kAhead < best.size()) rows.PrefetchRecord(best[i + kAhead].row);
    const bool found = i < best.size();
    keys(first_place + i, found ? rows.key(best[i].row) : padding);
    scores[i] = found ? best[i].score : -std::numeric_limits<float>::infinity();
  }
}

}  // namespace

absl::Status Search(const Rows& rows, CodedRows& coded,
                    const TableOptions& options, const SearchRequest& request,
                    KeySink keys, absl::Span<float> scores,
                    const Threads& threads) {
  const size_t dim = rows.dim();
  const size_t query_count = request.exclude.size();
  if (query_count == 0) return absl::OkStatus();
  // A row of denormals still has a direction.
  const ScopedFloatMode keep_denormals(FE_DFL_ENV);
  std::vector<RowId> allowed;
  if (request.allow) {
    allowed = DistinctRows(rows.Find(*request.allow, threads));
  } else {
    CARLS_RETURN_IF_ERROR(coded.Refresh(rows, threads));
  }
  const size_t candidates = request.allow ? allowed.size() : rows.size();
  const Buffer<RowId> excluded = rows.Find(request.exclude.keys, threads);
  const Ranking ranking = {rows, options.key_type, request.k, request.cosine};
  const Plan plan =
      MakePlan(query_count, candidates, dim, request.k, threads.count());

  threads.For(query_count, plan.block_queries, [&](size_t first, size_t last) {
    std::vector<Query> queries;
    for (size_t q = first; q < last; ++q) {
      queries.emplace_back(
          request.queries.subspan(q * dim, dim), request.cosine,
          std::vector<RowId>(excluded.data() + request.exclude.starts[q],
                             excluded.data() + request.exclude.starts[q + 1]));
    }
    std::vector<std::vector<Shortlist>> parts(
        CeilDiv(candidates, plan.part_rows));
    threads.For(candidates, plan.part_rows, [&](size_t begin, size_t end) {
      Scanner scanner(ranking, queries);
      if (request.allow) {
        scanner.ScanList(absl::MakeSpan(allowed).subspan(begin, end - begin));
      } else {
        scanner.ScanTable(coded, begin, end);
      }
      parts[begin / plan.part_rows] = std::move(scanner).Finish();
    });
    for (size_t q = first; q < last; ++q) {
      Shortlist best(ranking, queries[q - first]);
      for (const auto& part : parts) best.Merge(part[q - first]);
      WriteResult(best.Finish(), rows, options.padding_key, q * request.k, keys,
                  scores.subspan(q * request.k, request.k));
    }
  });
  return absl::OkStatus();
}

}  // namespace carls
