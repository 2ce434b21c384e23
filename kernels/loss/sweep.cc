#include "kernels/loss/sweep.h"

#include "kernels/base/packed_matrix.h"
#include "kernels/loss/example_loss.h"
#include "kernels/loss/score_scan.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

constexpr size_t kSweptTile = 4 * simd::kRowTile;

size_t BlockExamples(size_t dim) {
  return 2 * simd::kRowTile * std::clamp<size_t>(dim / 64, 1, 4);
}

}  // namespace

double SweepBytes(size_t rows, size_t dim) {
  return 4.0 * BlockExamples(dim) *
         (rows + std::min<size_t>(rows / 256, 64) * dim);
}

void Run(const Sweep& sweep, SoftmaxFactor factor_of, const Threads& threads) {
  const Positives& positives = sweep.examples.positives;
  const size_t examples = positives.unmasked.size();
  const size_t dim = sweep.examples.inputs.dim, rows = sweep.rows.size() / dim;
  const size_t most = std::min(BlockExamples(dim), examples);
  // By the size alone, so that results do not depend on threads.
  const size_t part_rows =
      kSweptTile * std::max<size_t>(4, rows / kSweptTile / 32);
  const size_t parts = CeilDiv(rows, part_rows);
  // A block's scores have a column for each example, and a line for each row.
  const Buffer<float> inputs(most * dim), scores(most * rows),
      tile_shifts(most * CeilDiv(rows, kSweptTile));
  // Each part's share of the inputs' gradients.
  const Buffer<float> partial(sweep.to_inputs.empty() ? 0 : parts * most * dim);
  if (examples == 0)
    std::fill(sweep.to_rows.begin(), sweep.to_rows.end(), 0.0f);

  for (size_t first = 0; first < examples; first += most) {
    const size_t columns = std::min(most, examples - first);
    const std::vector<Hole> holes = GatherExamples(
        {&positives.unmasked[first], columns}, positives, sweep.places,
        sweep.examples.inputs[0], dim, inputs.data());

    // This leaves exp(score - shift), with a shift for each tile and column.
    const auto by_column =
        PackedMatrix::TransposeOf(inputs.data(), columns, dim);
    std::vector<float> shifts(parts * columns, simd::ExpSum().shift);
    std::vector<double> sums(parts * columns);
    threads.For(rows, part_rows, [&](size_t begin, size_t end) {
      const size_t at = begin / part_rows * columns;
      auto hole = std::lower_bound(holes.begin(), holes.end(), Hole(begin, 0));
      for (size_t row = begin; row < end; row += kSweptTile) {
        threads.ThrowIfCancelled();
        const size_t count = std::min(kSweptTile, end - row);
        float* tile = &scores[row * columns];
        simd::Multiply({&sweep.rows[row * dim], count, dim, 1},
                       by_column.panels(), {tile, columns});
        for (; hole != holes.end() && hole->first - row < count; ++hole)
          scores[hole->first * columns + hole->second] = kVoidScore;
        simd::ExponentiateColumns(tile, count, columns, &shifts[at], &sums[at]);
        std::copy_n(&shifts[at], columns,
                    &tile_shifts[row / kSweptTile * columns]);
      }
    });
    std::vector<float> final_shifts(columns), factors(columns);
    for (size_t c = 0; c < columns; ++c) {
      simd::ExpSum total;
      for (size_t i = c; i < sums.size(); i += columns)
        total.Add({shifts[i], sums[i]});
      final_shifts[c] = total.shift;
      factors[c] = factor_of(first + c, total);
    }
    if (sweep.to_inputs.empty() && sweep.to_rows.empty()) continue;

    // Rescaled, those are the derivatives by the scores.
    const auto by_row = PackedMatrix::Of(inputs.data(), columns, dim);
    const size_t floats = columns * dim;
    threads.For(rows, part_rows, [&](size_t begin, size_t end) {
      const Buffer<float> room(simd::Panels{nullptr, kSweptTile, dim}.floats());
      for (size_t row = begin; row < end; row += kSweptTile) {
        threads.ThrowIfCancelled();
        const size_t count = std::min(kSweptTile, end - row);
        float* tile = &scores[row * columns];
        simd::RescaleColumns(tile, count, columns,
                             &tile_shifts[row / kSweptTile * columns],
                             final_shifts.data(), factors.data());
        if (!sweep.to_rows.empty())
          simd::Multiply({tile, count, columns, 1}, by_row.panels(),
                         {&sweep.to_rows[row * dim], dim, first > 0});
        if (sweep.to_inputs.empty()) continue;
        const simd::Panels packed = {room.data(), count, dim};
        simd::PackRows(&sweep.rows[row * dim], 0, count, packed);
        simd::Multiply(
            {tile, columns, 1, columns}, packed,
            {&partial[begin / part_rows * floats], dim, row > begin});
      }
    });
    if (sweep.to_inputs.empty()) continue;
    float* to_inputs = &sweep.to_inputs[first * dim];
    std::fill_n(to_inputs, floats, 0.0f);
    for (size_t part = 0; part < parts; ++part)
      simd::AddScaled(&partial[part * floats], 1, floats, to_inputs);
  }
}

}  // namespace carls
