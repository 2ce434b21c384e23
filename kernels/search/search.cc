#include "kernels/search/search.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <vector>

#include "kernels/base/float_mode.h"
#include "kernels/base/memory.h"
#include "kernels/base/status.h"
#include "kernels/model/row_map.h"
#include "kernels/search/scanner.h"
#include "kernels/search/shortlist.h"
#include "kernels/simd/screen.h"
#include "kernels/simd/vectors.h"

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
          RoundUp(CeilDiv(rows + 1, parts), simd::kStripRows)};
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

// A query of zeros ties with every row, which no screen can help with. These
// are the rows that such a query may need: those with the `count` smallest
// keys.
std::vector<RowId> SmallestKeys(const Ranking& ranking, std::vector<RowId> rows,
                                size_t count) {
  if (count >= rows.size()) return rows;
  std::partial_sort(rows.begin(), rows.begin() + count, rows.end(),
                    [&](RowId a, RowId b) {
                      return KeyLess(ranking.key_type, ranking.rows.key(a),
                                     ranking.rows.key(b));
                    });
  rows.resize(count);
  return rows;
}

void WriteResult(absl::Span<const Shortlist::Scored> best, const Rows& rows,
                 Key padding, size_t first_place, const KeySink& keys,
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
                    const KeySink& keys, absl::Span<float> scores,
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
  const Ranking ranking = {rows, options.key_type, request.k, request.cosine,
                           candidates};
  const auto starts = request.exclude.starts;
  const auto make_query = [&](size_t q) {
    return Query(request.queries.subspan(q * dim, dim), request.cosine,
                 std::vector<RowId>(excluded.data() + starts[q],
                                    excluded.data() + starts[q + 1]));
  };
  const auto write = [&](size_t q, Shortlist& best) {
    WriteResult(best.Finish(), rows, options.padding_key, q * request.k, keys,
                scores.subspan(q * request.k, request.k));
  };

  std::vector<size_t> zeros, others;
  size_t most_excluded = 0;
  for (size_t q = 0; q < query_count; ++q) {
    const bool screened =
        candidates > 0 && simd::MaxAbs(&request.queries[q * dim], dim) > 0;
    (screened ? others : zeros).push_back(q);
    most_excluded = std::max<size_t>(most_excluded, starts[q + 1] - starts[q]);
  }
  if (!zeros.empty()) {
    std::vector<RowId> all = allowed;
    if (!request.allow) {
      all.resize(candidates);
      std::iota(all.begin(), all.end(), 0);
    }
    const auto smallest =
        SmallestKeys(ranking, std::move(all), request.k + most_excluded);
    threads.For(
        zeros.size(), Grain(smallest.size() * dim),
        [&](size_t first, size_t last) {
          for (size_t q : absl::MakeSpan(zeros).subspan(first, last - first)) {
            threads.ThrowIfCancelled();
            const Query query = make_query(q);
            Shortlist best(ranking, query);
            for (RowId row : smallest) best.Add(row);
            best.Settle();
            write(q, best);
          }
        });
  }
  if (others.empty()) return absl::OkStatus();

  const Plan plan =
      MakePlan(others.size(), candidates, dim, request.k, threads.count());
  threads.For(
      others.size(), plan.block_queries, [&](size_t first, size_t last) {
        std::vector<Query> queries;
        for (size_t i = first; i < last; ++i)
          queries.push_back(make_query(others[i]));
        std::vector<std::vector<Shortlist>> parts(
            CeilDiv(candidates, plan.part_rows));
        threads.For(candidates, plan.part_rows, [&](size_t begin, size_t end) {
          Scanner scanner(ranking, queries, threads);
          if (request.allow) {
            scanner.ScanList(
                absl::MakeSpan(allowed).subspan(begin, end - begin));
          } else {
            scanner.ScanTable(coded, begin, end);
          }
          parts[begin / plan.part_rows] = std::move(scanner).Finish();
        });
        for (size_t i = 0; i < queries.size(); ++i) {
          Shortlist& best = parts[0][i];
          for (size_t p = 1; p < parts.size(); ++p) best.Merge(parts[p][i]);
          write(others[first + i], best);
        }
      });
  return absl::OkStatus();
}

}  // namespace carls
