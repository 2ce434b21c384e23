#include "kernels/loss/losses.h"

#include "kernels/simd/vectors.h"

namespace carls {

double Divisor(Reduction reduction, const Positives& positives) {
  return reduction == Reduction::kMean
             ? std::max<size_t>(positives.unmasked.size(), 1)
             : 1;
}

void Reduce(absl::Span<const float> losses, const Positives& positives,
            LossOutputs outputs) {
  for (size_t i = 0; i < positives.examples(); ++i)
    outputs.positive_counts[i] = positives.count(i) - positives.hard_count(i);
  if (outputs.reduction != Reduction::kNone) {
    outputs.loss[0] = std::accumulate(losses.begin(), losses.end(), 0.0) /
                      Divisor(outputs.reduction, positives);
    return;
  }
  std::fill(outputs.loss.begin(), outputs.loss.end(), 0.0f);
  for (size_t i = 0; i < losses.size(); ++i)
    outputs.loss[positives.unmasked[i]] = losses[i];
}

LossMemo::Sizes MemoSizes(const LossHeader& header, const Positives& positives,
                          size_t dim, bool bias) {
  const size_t count = positives.unmasked.size(), own = positives.keys.size();
  const size_t columns = header.columns, slots = count * header.stride();
  const bool cosine = header.cosine != 0;
  const auto sizes = [&](size_t slopes, size_t refs, size_t rows,
                         size_t own_slopes, size_t places) {
    return LossMemo::Sizes{count * dim, count, own,
                           slopes,      refs,  (cosine * own + rows) * dim,
                           own_slopes,  places};
  };
  switch (header.negatives) {
    case Negatives::kPerExample:
      return sizes(slots, slots, 0, cosine * (1 + bias) * slots, 0);
    case Negatives::kShared:
      return sizes(slots, columns, cosine * columns, 0, 0);
    case Negatives::kAllSummed:
      return sizes(columns * dim, columns, 0, 0, 0);
    case Negatives::kAllKept:
      return sizes(count, columns, columns, 0, own);
  }
  RefuseForeignMemo();
}

LaidOutLoss::LaidOutLoss(const LossCall& call, Negatives negatives,
                         size_t columns)
    : call_(call), losses_(call.examples.positives.unmasked.size()) {
  const auto& [positives, inputs] = call.examples;
  const auto [cosine, temperature, bias] = inputs.similarity;
  const LossHeader header = {
      {},     columns,     call.outputs.reduction, negatives,
      cosine, temperature, positives.hardest};
  parts.losses = absl::MakeSpan(losses_);
  parts.stride = header.stride();
  std::tie(parts.input_gradients, parts.offset_gradients,
           parts.positive_coefficients, parts.negative_coefficients,
           parts.negatives, parts.positive_values, parts.own_coefficients,
           places) =
      LossMemo::Create(call.allocate, header, positives.lists,
                       MemoSizes(header, positives, inputs.dim, bias),
                       &header_);
}

void LaidOutLoss::AddPositives(const ScaledRows& rows, size_t begin,
                               size_t end) const {
  const Positives& positives = call_.examples.positives;
  for (size_t i = begin; i < end; ++i) {
    const int32_t* start = &positives.starts[positives.unmasked[i]];
    for (int32_t p = start[0]; p < start[1]; ++p)
      simd::AddScaled(rows[p], parts.positive_coefficients[p], rows.dim,
                      &parts.input_gradients[i * rows.dim]);
  }
}

void LaidOutLoss::Finish(Origin origin) const {
  header_->origin = origin;
  Reduce(losses_, call_.examples.positives, call_.outputs);
}

}  // namespace carls
