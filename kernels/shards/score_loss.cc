#include "kernels/shards/score_loss.h"

#include "kernels/simd/vectors.h"

namespace carls {

void LossOfScores(const BatchScores& scores, const Positives& positives,
                  const ExampleLoss& loss, LossOutputs outputs) {
  const size_t width =
      scores.negatives.size() / std::max<size_t>(positives.examples(), 1);
  const float share = 1 / Divisor(outputs.reduction, positives);
  const std::vector<float> ones(width, 1);
  std::vector<float> losses, biases(width);
  for (size_t example = 0; example < positives.examples(); ++example) {
    const auto negatives = scores.negatives.subspan(example * width, width);
    const auto listed = positives.Of(example, scores.positives);
    if (listed.empty()) {
      std::fill(negatives.begin(), negatives.end(), 0.0f);
      scores.offset_gradients[example] = 0;
      continue;
    }
    for (size_t i = 0; i < width; ++i)
      biases[i] = loss.Bias(scores.negative_log_counts[example * width + i]);
    const auto [own, hardest] = positives.Split(example, listed);
    const ExampleLoss::Result result = loss.Differentiate(
        {own, &scores.positive_log_counts[positives.starts[example]], hardest,
         negatives, biases.data(), ones.data()});
    losses.push_back(result.loss);
    scores.offset_gradients[example] = result.offset_gradient * share;
    for (auto slopes : {listed, negatives})
      simd::Scale(slopes.data(), share, slopes.size(), slopes.data());
  }
  Reduce(losses, positives, outputs);
}

}  // namespace carls
