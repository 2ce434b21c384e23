#include "kernels/loss/losses.h"

#include "kernels/loss/shared_loss.h"

namespace carls {

LossParts LayOutLoss(const LossCall& call, const Positives& positives,
                     size_t dim, size_t columns, absl::Span<float> losses,
                     LossHeader** header) {
  const bool shared = call.request.sampler.shared;
  const auto [cosine, temperature, bias] = call.examples.similarity;
  const size_t count = positives.unmasked.size();
  const size_t stride = shared ? SharedStride(columns) : columns;
  const size_t own = positives.keys.size();
  const auto [inputs, offsets, positive_slopes, negative_slopes, negatives,
              rows, own_slopes, places] =
      LossMemo::Create(call.allocate,
                       {{},
                        stride,
                        call.reduction,
                        shared ? Negatives::kShared : Negatives::kPerExample,
                        cosine,
                        temperature,
                        positives.hardest},
                       call.examples.positives,
                       {count * dim, count, own, count * stride,
                        shared ? columns : count * stride,
                        cosine ? (own + (shared ? columns : 0)) * dim : 0,
                        cosine && !shared ? (1 + bias) * count * stride : 0, 0},
                       header);
  return LossParts{losses, inputs,    offsets, positive_slopes, negative_slopes,
                   stride, negatives, rows,    own_slopes};
}

double Divisor(Reduction reduction, const Positives& positives) {
  return reduction == Reduction::kMean
             ? std::max<size_t>(positives.unmasked.size(), 1)
             : 1;
}

void Reduce(absl::Span<const float> losses, const Positives& positives,
            Reduction reduction, LossOutputs outputs) {
  for (size_t i = 0; i < positives.examples(); ++i)
    outputs.positive_counts[i] = positives.count(i) - positives.hard_count(i);
  if (reduction != Reduction::kNone) {
    outputs.loss[0] = std::accumulate(losses.begin(), losses.end(), 0.0) /
                      Divisor(reduction, positives);
    return;
  }
  std::fill(outputs.loss.begin(), outputs.loss.end(), 0.0f);
  for (size_t i = 0; i < losses.size(); ++i)
    outputs.loss[positives.unmasked[i]] = losses[i];
}

void LossOfSample(const Sample& sample, const Positives& positives, size_t dim,
                  Origin origin, const LossCall& call, const Threads& threads) {
  const size_t columns = sample.negatives.size();
  // The negatives are packed twice, and for a cosine scaled and kept too.
  CheckMemory((call.examples.similarity.cosine ? 16.0 : 8.0) * columns * dim,
              "This loss");
  std::vector<float> losses(positives.unmasked.size());
  LossHeader* header;
  const LossParts parts = LayOutLoss(call, positives, dim, columns,
                                     absl::MakeSpan(losses), &header);
  header->origin = origin;
  std::copy_n(sample.values.begin(), parts.positive_values.size(),
              parts.positive_values.begin());
  SharedLoss(sample,
             ExampleLoss(call.objective, call.request.sampler.redraws(),
                         call.request.num_samples, sample.table_size),
             ScaledBatch(call.examples, positives, dim, threads).batch(), dim,
             parts, threads);
  Reduce(losses, positives, call.reduction, call.outputs);
}

}  // namespace carls
