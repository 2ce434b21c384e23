#include "kernels/table/exact_loss.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "kernels/simd/activations.h"
#include "kernels/simd/matrix.h"
#include "kernels/simd/vectors.h"
#include "kernels/table/packed_matrix.h"

namespace carls {
namespace {

constexpr size_t kExamplesAtOnce = 256;
constexpr size_t kTileRows = 2 * simd::kRowTile;
// The table is cut by its size alone, so that sums do not depend on threads.
constexpr size_t kMostParts = 64;
constexpr size_t kLeastPartRows = 16 * kTileRows;

// A stored positive and its example's column.
using Hole = std::pair<RowId, size_t>;

// Σ exp(score) over all rows but the holes, for each column of `inputs`.
std::vector<simd::ExpSum> SumExponentials(const Rows& rows, simd::Panels inputs,
                                          const std::vector<Hole>& holes,
                                          const Threads& threads) {
  const size_t columns = inputs.columns;
  const size_t part_rows =
      std::max(kLeastPartRows, CeilDiv(rows.size(), kMostParts));
  const size_t parts = CeilDiv(rows.size(), part_rows);
  constexpr float kLowest = std::numeric_limits<float>::lowest();
  std::vector<simd::ExpSum> partial(parts * columns);
  threads.For(rows.size(), part_rows, [&](size_t begin, size_t end) {
    const Buffer<float> scores(kTileRows * columns);
    std::vector<float> shifts(columns, kLowest);
    std::vector<double> sums(columns);
    auto hole = std::lower_bound(holes.begin(), holes.end(), Hole(begin, 0));
    for (size_t row = begin, count; row < end; row += count) {
      count = std::min({kTileRows, end - row, rows.RunFrom(row)});
      simd::Multiply({rows.values(row), count, rows.dim(), 1}, inputs,
                     scores.data(), columns);
      for (; hole != holes.end() && hole->first - row < count; ++hole) {
        scores[(hole->first - row) * columns + hole->second] = kVoidScore;
      }
      simd::AddColumnExponentials(scores.data(), count, columns, shifts.data(),
                                  sums.data());
    }
    for (size_t c = 0; c < columns; ++c) {
      partial[begin / part_rows * columns + c] = {shifts[c], sums[c]};
    }
  });

  std::vector<simd::ExpSum> totals(columns, {kLowest, 0});
  for (size_t i = 0; i < partial.size(); ++i) {
    simd::ExpSum& total = totals[i % columns];
    const double shift = std::max(total.shift, partial[i].shift);
    total.sum = total.sum * std::exp(total.shift - shift) +
                partial[i].sum * std::exp(partial[i].shift - shift);
    total.shift = shift;
  }
  return totals;
}

}  // namespace

void ExactLoss(const Rows& rows, Batch batch,
               absl::Span<const RowId> positive_rows,
               const float* positive_values, absl::Span<float> losses,
               const Threads& threads) {
  const Positives& positives = batch.positives;
  const size_t dim = rows.dim();
  threads.For(losses.size(), kExamplesAtOnce, [&](size_t begin, size_t end) {
    const size_t columns = end - begin;
    const Buffer<float> inputs(columns * dim);
    std::vector<Hole> holes;
    for (size_t c = 0; c < columns; ++c) {
      const size_t example = positives.unmasked[begin + c];
      std::copy_n(&batch.inputs[example * dim], dim, &inputs[c * dim]);
      for (RowId row : positive_rows.subspan(positives.starts[example],
                                             positives.count(example))) {
        if (row != kNoRow) holes.emplace_back(row, c);
      }
    }
    std::sort(holes.begin(), holes.end());
    const auto packed = PackedMatrix::TransposeOf(inputs.data(), columns, dim);
    const auto negatives =
        SumExponentials(rows, packed.panels(), holes, threads);

    std::vector<float> scores;
    for (size_t c = 0; c < columns; ++c) {
      const size_t example = positives.unmasked[begin + c];
      scores.resize(positives.count(example));
      for (size_t p = 0; p < scores.size(); ++p) {
        const float* row =
            positive_values + (positives.starts[example] + p) * dim;
        simd::Dots(&inputs[c * dim], &row, 1, 1, dim, &scores[p]);
      }
      losses[begin + c] =
          SoftmaxLoss(absl::MakeSpan(scores), nullptr, negatives[c]).loss;
    }
  });
}

}  // namespace carls
