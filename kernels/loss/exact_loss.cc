#include "kernels/loss/exact_loss.h"

#include "absl/container/fixed_array.h"
#include "kernels/base/packed_matrix.h"
#include "kernels/loss/score_scan.h"
#include "kernels/loss/softmax_loss.h"
#include "kernels/loss/sweep.h"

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

}  // namespace carls
