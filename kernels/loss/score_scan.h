// Scores every row for a few inputs, a tile at a time.
#pragma once

#include "kernels/loss/example_loss.h"
#include "kernels/model/positives.h"
#include "kernels/model/similarity.h"
#include "kernels/rows/instant.h"
#include "kernels/simd/activations.h"
#include "kernels/simd/matrix.h"

namespace carls {

inline constexpr size_t kTileRows = 2 * simd::kRowTile;

inline size_t PartRows(const Instant& rows) {
  constexpr size_t kMostParts = 64;
  return std::max(16 * kTileRows, CeilDiv(rows.size(), kMostParts));
}

// A row that one input leaves out, and that input's column.
using Hole = std::pair<RowId, size_t>;

// Copies the inputs of these examples to `columns`, and returns their holes,
// sorted. `places` has the row, or kNoRow, of each of positives.keys.
inline std::vector<Hole> GatherExamples(absl::Span<const int32_t> examples,
                                        const Positives& positives,
                                        absl::Span<const RowId> places,
                                        const float* inputs, size_t dim,
                                        float* columns) {
  std::vector<Hole> holes;
  for (size_t c = 0; c < examples.size(); ++c) {
    std::copy_n(inputs + examples[c] * dim, dim, columns + c * dim);
    for (RowId row : positives.Of(examples[c], places)) {
      if (row != kNoRow) holes.emplace_back(row, c);
    }
  }
  std::sort(holes.begin(), holes.end());
  return holes;
}

// The table is cut into parts by its size alone, so that results do not depend
// on threads.
inline size_t PartCount(const Instant& rows) {
  return CeilDiv(rows.size(), PartRows(rows));
}

// Gets the scores of `count` rows from `first` on, row-major with a column for
// each input. A part's tiles come in order, on one thread.
using VisitScores = absl::FunctionRef<void(size_t part, RowId first,
                                           size_t count, const float* scores)>;

// Σ exp(score) over all rows, for each column of `inputs`. `holes` are sorted,
// and score kVoidScore. With `unit_rows`, rows are first scaled to norm 1.
inline std::vector<simd::ExpSum> ScanScores(const Instant& rows,
                                            simd::Panels inputs, bool unit_rows,
                                            absl::Span<const Hole> holes,
                                            VisitScores visit,
                                            const Threads& threads) {
  const size_t columns = inputs.columns;
  const size_t dim = rows.width();
  const size_t part_rows = PartRows(rows);
  std::vector<simd::ExpSum> partial(PartCount(rows) * columns);
  threads.For(rows.size(), part_rows, [&](size_t begin, size_t end) {
    const Buffer<float> scores(kTileRows * columns),
        units(unit_rows ? kTileRows * dim : 0);
    std::vector<float> shifts(columns, simd::ExpSum().shift);
    std::vector<double> sums(columns);
    auto hole = std::lower_bound(holes.begin(), holes.end(), Hole(begin, 0));
    for (size_t row = begin, count; row < end; row += count) {
      threads.ThrowIfCancelled();
      const Instant::Reader reader(rows, rows.Stretch(row, kTileRows),
                                   Access::kScan);
      const float* tile =
          reader.Run(row, count = std::min(kTileRows, end - row));
      // A tile of 16-bit rows is read at once, with no arithmetic to hide that.
      for (size_t i = row + count; rows.bytes(RowStorage::kValues) < 4 * dim &&
                                   i < std::min(end, row + 2 * count);
           ++i)
        reader.Prefetch(i);
      for (size_t i = 0; unit_rows && i < count; ++i)
        ScaleRow(tile + i * dim, dim, {true, 1, rows.has_bias()},
                 &units[i * dim]);
      simd::Multiply({unit_rows ? units.data() : tile, count, dim, 1}, inputs,
                     {scores.data(), columns});
      for (; hole != holes.end() && hole->first - row < count; ++hole) {
        scores[(hole->first - row) * columns + hole->second] = kVoidScore;
      }
      visit(begin / part_rows, row, count, scores.data());
      simd::ExponentiateColumns(scores.data(), count, columns, shifts.data(),
                                sums.data());
    }
    for (size_t c = 0; c < columns; ++c) {
      partial[begin / part_rows * columns + c] = {shifts[c], sums[c]};
    }
  });

  std::vector<simd::ExpSum> totals(columns);
  for (size_t i = 0; i < partial.size(); ++i)
    totals[i % columns].Add(partial[i]);
  return totals;
}

}  // namespace carls
