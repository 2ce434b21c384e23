#include "kernels/loss/exact_loss.h"

#include "absl/container/fixed_array.h"
#include "kernels/base/packed_matrix.h"
#include "kernels/loss/example_loss.h"
#include "kernels/loss/score_scan.h"
#include "kernels/loss/softmax_loss.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

constexpr size_t kExamplesAtOnce = 256;

// `own` has the example's positives, and `slopes` gets the derivative by each.
SoftmaxResult ExactLossOfOne(const float* input, const float* own, size_t dim,
                             simd::ExpSum others, absl::Span<float> slopes) {
  for (size_t p = 0; p < slopes.size(); ++p)
    slopes[p] = simd::Dot(input, own + p * dim, dim);
  const absl::FixedArray<PositiveCorrection, 8> uncorrected(slopes.size());
  return SoftmaxLoss(slopes, uncorrected, others);
}

constexpr size_t kSweptTile = 4 * simd::kRowTile;

size_t BlockExamples(size_t dim) {
  return 2 * simd::kRowTile * std::clamp<size_t>(dim / 64, 1, 4);
}

}  // namespace

std::vector<simd::ExpSum> SumOverOthers(const Instant& rows, Batch batch,
                                        absl::Span<const RowId> positive_rows,
                                        const Threads& threads) {
  const Positives& positives = *batch.positives;
  const size_t dim = rows.width();
  std::vector<simd::ExpSum> sums(positives.unmasked.size());
  threads.For(sums.size(), kExamplesAtOnce, [&](size_t begin, size_t end) {
    const size_t columns = end - begin;
    const Buffer<float> inputs(columns * dim);
    const std::vector<Hole> holes =
        GatherExamples({&positives.unmasked[begin], columns}, positives,
                       positive_rows, batch.inputs.data(), dim, inputs.data());
    const auto packed = PackedMatrix::TransposeOf(inputs.data(), columns, dim);
    const auto negatives = ScanScores(
        rows, packed.panels(), batch.unit_rows, holes, [](auto...) {}, threads);

    std::copy(negatives.begin(), negatives.end(), sums.begin() + begin);
  });
  return sums;
}

void ExactLoss(Batch batch, size_t dim, absl::Span<const float> positive_values,
               absl::Span<const simd::ExpSum> others,
               absl::Span<float> losses) {
  const Positives& positives = *batch.positives;
  const ScaledRows own(positive_values, dim, {batch.unit_rows, 1, batch.bias},
                       {});
  std::vector<float> scores;
  for (size_t i = 0; i < losses.size(); ++i) {
    const size_t example = positives.unmasked[i];
    scores.resize(positives.count(example));
    losses[i] = ExactLossOfOne(&batch.inputs[example * dim],
                               own[positives.starts[example]], dim, others[i],
                               absl::MakeSpan(scores))
                    .loss;
  }
}

void LossOfAllRows(const AllRows& all, Origin origin, const LossCall& call,
                   bool trains_rows, const Threads& threads) {
  const Positives& positives = call.examples.positives;
  const ScaledRows& inputs = call.examples.inputs;
  const bool cosine = inputs.similarity.cosine;
  const size_t count = positives.unmasked.size(), dim = inputs.dim;
  const size_t trained = trains_rows && count > 0 ? all.refs.size() : 0;
  // Under a reduction all examples weigh the same, so the rows' gradient can be
  // summed now, while the scores are at hand.
  const bool summed =
      call.outputs.reduction != Reduction::kNone || trained == 0;
  CheckMemory(SweepBytes(all.refs.size(), dim) +
                  4.0 * (trained * dim + cosine * all.values.size()),
              "This loss");
  const LaidOutLoss memo(
      call, summed ? Negatives::kAllSummed : Negatives::kAllKept, trained);
  const LossParts& parts = memo.parts;
  const size_t own_floats = positives.keys.size() * dim;
  std::fill_n(parts.offset_gradients.begin(), count, 0.0f);
  std::copy_n(all.refs.begin(), trained, parts.negatives.begin());
  std::copy_n(all.places.begin(), memo.places.size(), memo.places.begin());
  std::copy_n(all.values.begin() + (cosine ? 0 : own_floats),
              parts.positive_values.size(), parts.positive_values.begin());

  const ScaledRows rows = inputs.Match(all.values.span(), threads);
  const auto to_rows =
      summed ? parts.negative_coefficients : absl::Span<float>();
  const auto factor = [&](size_t i, simd::ExpSum others) {
    const size_t example = positives.unmasked[i];
    const SoftmaxResult result = ExactLossOfOne(
        inputs[example], rows[positives.starts[example]], dim, others,
        positives.Of(example, parts.positive_coefficients));
    parts.losses[i] = result.loss;
    if (!summed) parts.negative_coefficients[i] = result.negative_factor;
    return result.negative_factor;
  };
  Run({call.examples, all.places.span(), rows.span().subspan(own_floats),
       parts.input_gradients, to_rows},
      factor, threads);
  memo.AddPositives(rows, 0, count);
  if (cosine)
    UnscaleGradients(rows.given.subspan(own_floats), dim, rows.similarity,
                     to_rows, threads);
  memo.Finish(origin);
}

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
