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

void LossOfAllRows(const AllRows& all, const Positives& positives, size_t dim,
                   Origin origin, const ExactCall& call,
                   const Threads& threads) {
  const Similarity similarity = call.examples.similarity;
  const size_t count = positives.unmasked.size(), own = positives.keys.size();
  const size_t trained = call.trains_rows && count > 0 ? all.refs.size() : 0;
  // Under a reduction all examples weigh the same, so the rows' gradient can be
  // summed now, while the scores are at hand.
  const bool summed = call.reduction != Reduction::kNone || trained == 0;
  CheckMemory(SweepBytes(all.refs.size(), dim) +
                  4.0 * (trained * dim + similarity.cosine * all.values.size()),
              "This loss");
  const auto [to_inputs, to_offset, own_slopes, slopes, refs, values, unused,
              places] =
      LossMemo::Create(
          call.allocate,
          {origin, 0, call.reduction,
           summed ? Negatives::kAllSummed : Negatives::kAllKept,
           similarity.cosine, similarity.temperature},
          call.examples.positives,
          {count * dim, count, own, summed ? trained * dim : count, trained,
           (similarity.cosine * own + !summed * trained) * dim, 0,
           summed ? 0 : own});
  const auto stored = all.values.span().subspan(own * dim);
  std::fill(to_offset.begin(), to_offset.end(), 0.0f);
  std::copy_n(all.refs.begin(), trained, refs.begin());
  std::copy_n(all.places.begin(), places.size(), places.begin());
  std::copy_n(stored.begin() - similarity.cosine * own * dim, values.size(),
              values.begin());

  const ScaledRows inputs(call.examples.inputs, dim, similarity, threads);
  const ScaledRows rows(all.values.span(), dim, similarity.OfRows(), threads);
  std::vector<float> losses(count);
  Run(
      {positives, all.places.span(), inputs.span(),
       rows.span().subspan(own * dim), dim, to_inputs,
       summed ? slopes : absl::Span<float>()},
      [&, own_slopes = own_slopes, slopes = slopes](size_t i,
                                                    simd::ExpSum others) {
        const size_t example = positives.unmasked[i];
        const SoftmaxResult result =
            ExactLossOfOne(inputs[example], rows[positives.starts[example]],
                           dim, others, positives.Of(example, own_slopes));
        losses[i] = result.loss;
        if (!summed) slopes[i] = result.negative_factor;
        return result.negative_factor;
      },
      threads);
  for (size_t i = 0; i < count; ++i) {
    const size_t example = positives.unmasked[i];
    for (int32_t p = positives.starts[example];
         p < positives.starts[example + 1]; ++p)
      simd::AddScaled(rows[p], own_slopes[p], dim, &to_inputs[i * dim]);
  }
  if (summed && similarity.cosine)
    UnscaleGradients(stored, dim, similarity.OfRows(), slopes, threads);
  Reduce(losses, positives, call.reduction, call.outputs);
}

}  // namespace carls
