#include "kernels/search/scanner.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "kernels/base/memory.h"
#include "kernels/rows/row_storage.h"
#include "kernels/simd/matrix.h"
#include "kernels/simd/prefetch.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

using simd::kBlockRows;
using simd::kStripRows;

// A tile of codes stays in the first-level cache while all queries pass over
// it. A strip of long rows makes do with the second.
constexpr size_t kTileBytes = 28 << 10;
constexpr size_t kFloatTileRows = 2 * simd::kRowTile;
// With fewer queries, a matrix product is no faster than scoring each row.
constexpr size_t kLeastQueriesToMultiply = 4;

}  // namespace

Scanner::Scanner(const Ranking& ranking, absl::Span<const Query> queries,
                 const Threads& threads)
    : ranking_(ranking), queries_(queries), threads_(threads) {
  shortlists_.reserve(queries.size());
  for (const Query& query : queries) {
    Shortlist& shortlist = shortlists_.emplace_back(ranking, query);
    thresholds_.push_back(shortlist.threshold());
    candidates_.push_back(&shortlist.waiting());
  }
}

void Scanner::Review() {
  for (size_t q = 0; q < shortlists_.size(); ++q) {
    if (shortlists_[q].Review()) thresholds_[q] = shortlists_[q].threshold();
  }
}

void Scanner::ScanTable(const CodedRows& coded, size_t begin, size_t end) {
  for (const Query& query : queries_) {
    coded_queries_.push_back(
        simd::EncodeQuery(query.values.data(), query.values.size()));
  }
  // Where bytes cannot tell the rows apart, go on in float32 for a while.
  constexpr size_t kTrialRows = 12 * simd::kMostScreenRows;
  constexpr size_t kFloatRows = 8 * kTrialRows;
  std::vector<RowId> listed;
  size_t coded_rows = 0;
  size_t scored = 0;
  for (size_t row = begin; row < end;) {
    threads_.ThrowIfCancelled();
    scored -= RowsScored();
    ScreenCoded(coded, row, std::min(end, row + kTrialRows));
    scored += RowsScored();
    coded_rows += kTrialRows;
    row += kTrialRows;
    if (row < end && queries_.size() >= kLeastQueriesToMultiply &&
        scored > queries_.size() * (coded_rows / 4 + 8 * ranking_.k)) {
      listed.resize(std::min(kFloatRows, end - row));
      std::iota(listed.begin(), listed.end(), row);
      ScreenFloats(listed);
      row += kFloatRows;
    }
  }
}

void Scanner::ScanList(absl::Span<const RowId> rows) {
  if (queries_.size() >= kLeastQueriesToMultiply) return ScreenFloats(rows);
  for (RowId row : rows) {
    for (Shortlist& shortlist : shortlists_) shortlist.Add(row);
  }
}

size_t Scanner::RowsScored() const {
  size_t total = 0;
  for (const Shortlist& shortlist : shortlists_)
    total += shortlist.rows_scored();
  return total;
}

void Scanner::ScreenCoded(const CodedRows& coded, size_t begin, size_t end) {
  const size_t dim = ranking_.rows.dim();
  const size_t strip_bytes = kStripRows / kBlockRows * simd::BlockBytes(dim);
  const size_t tile_rows = std::clamp(kTileBytes / strip_bytes * kStripRows,
                                      kStripRows, simd::kMostScreenRows);
  for (size_t row = begin, count; row < end; row += count) {
    const size_t block = row / kBlockRows;
    count = std::min(
        {tile_rows, end - row, coded.blocks().RunFrom(block) * kBlockRows});
    simd::ScreenBlocks(coded.blocks()[block], row, count, dim,
                       coded_queries_.data(), ranking_.cosine, screen());
    Review();
  }
}

void Scanner::ScreenFloats(absl::Span<const RowId> rows) {
  const size_t dim = ranking_.rows.dim();
  const size_t columns = queries_.size();
  const RowStorage& storage = ranking_.rows.storage();
  if (!packed_queries_) {
    std::vector<float> all;
    for (const Query& query : queries_)
      all.insert(all.end(), query.values.begin(), query.values.end());
    packed_queries_ = PackedMatrix::TransposeOf(all.data(), columns, dim);
  }
  const Buffer<float> values(kFloatTileRows * dim),
      products(kFloatTileRows * columns);
  float factors[kFloatTileRows], slacks[kFloatTileRows];
  for (size_t begin = 0; begin < rows.size(); begin += kFloatTileRows) {
    threads_.ThrowIfCancelled();
    const auto tile = rows.subspan(begin, kFloatTileRows);
    for (size_t i = 0; i < tile.size(); ++i) {
      if (const size_t ahead = begin + i + simd::PrefetchDistance(dim);
          ahead < rows.size()) {
        storage.Prefetch(rows[ahead]);
      }
      storage.Read(RowStorage::kValues, tile[i], &values[i * dim]);
      const float* row = &values[i * dim];
      float square;
      simd::Dots(row, &row, 1, 1, dim, &square);
      const float norm = std::sqrt(square);
      if (simd::IsModerate(norm)) {
        factors[i] = ranking_.cosine ? 1 / norm : 1;
        slacks[i] = simd::RoundingSlack(dim) * norm * factors[i];
      } else {
        factors[i] = 0;
        slacks[i] = simd::MaxAbs(row, dim) == 0
                        ? 0
                        : std::numeric_limits<float>::infinity();
      }
    }
    simd::Multiply({values.data(), tile.size(), dim, 1},
                   packed_queries_->panels(), products.data(), columns);
    simd::ScreenProducts(products.data(), tile.data(), tile.size(), factors,
                         slacks, screen());
    Review();
  }
}

std::vector<Shortlist> Scanner::Finish() && {
  for (Shortlist& shortlist : shortlists_) shortlist.Settle();
  return std::move(shortlists_);
}

}  // namespace carls
