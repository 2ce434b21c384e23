#include "kernels/loss/example_loss.h"

#include "absl/container/fixed_array.h"
#include "kernels/simd/vectors.h"

namespace carls {
ExampleLoss::ExampleLoss(const Objective& objective, Redraws redraws,
                         size_t num_samples, int64_t table_size)
    : objective_(objective),
      redraws_(redraws),
      num_samples_(num_samples),
      table_size_(table_size),
      offset_(objective.offset.value_or(
          objective.correct ? -std::log(std::max<int64_t>(table_size, 1))
                            : 0)) {}

float ExampleLoss::Bias(float log_count, float multiplicity) const {
  if (objective_.kind == Objective::Kind::kSigmoid) {
    return objective_.correct ? offset_ - log_count : offset_;
  }
  return multiplicity == 1 ? -log_count : std::log(multiplicity) - log_count;
}

// A softmax over slots that were all drawn alike learns the true probabilities.
// Ours have no negative that is the positive, so the positive's own slot stands
// for those that such a draw would have given it too.
PositiveCorrection ExampleLoss::CorrectionOf(const Scores& scores,
                                             size_t positive, bool drew) const {
  const double log_count = scores.positive_log_counts[positive];
  PositiveCorrection correction = {-log_count};
  if (scores.positives.size() > 1)
    correction.variance = std::max(0.0, std::expm1(-log_count));
  if (redraws_ == Redraws::kShared) {
    if (const float hits = scores.positive_hits[positive]; hits > 0)
      correction.own += std::log1p(hits);
  } else if (redraws_ == Redraws::kPerExample && drew) {
    // Each negative's count is raised because the positives were left out of
    // the draw, by a share that matters only among very few rows.
    const int64_t others = table_size_ - scores.listed();
    const double slot = others > 3 ? 1 : 1 - 1.0 / std::max<int64_t>(others, 1);
    correction.own = std::log1p(slot * std::exp(-log_count));
  }
  return correction;
}

ExampleLoss::Result ExampleLoss::Softmax(const Scores& scores) const {
  float* negatives = scores.negatives.data();
  const size_t count = scores.negatives.size();
  const simd::ExpSum drawn =
      simd::Exponentiate(negatives, scores.biases, count);
  const absl::Span<float> own = scores.positives, hardest = scores.hardest;
  const bool drew = drawn.sum != 0;
  const bool took_all = !drew && table_size_ <= scores.listed();
  absl::FixedArray<PositiveCorrection, 8> corrections(own.size());
  for (size_t i = 0; i < own.size(); ++i) {
    // One that, as a negative, would have been taken for certain needs none.
    if (!hardest.empty() && (took_all || own[i] >= hardest.back())) continue;
    corrections[i] = CorrectionOf(scores, i, drew);
  }
  if (hardest.empty()) {
    const SoftmaxResult result = SoftmaxLoss(own, corrections, drawn);
    simd::Scale(negatives, result.negative_factor, count, negatives);
    return {result.loss, 0};
  }

  const absl::FixedArray<float> unbiased(hardest.size(), 0.0f);
  const simd::ExpSum hard =
      simd::Exponentiate(hardest.data(), unbiased.data(), hardest.size());
  simd::ExpSum all = drawn;
  all.Add(hard);
  const SoftmaxResult result = SoftmaxLoss(own, corrections, all);
  const auto factor = [&](simd::ExpSum part) {
    return result.negative_factor * std::exp(double{part.shift} - all.shift);
  };
  simd::Scale(negatives, factor(drawn), count, negatives);
  simd::Scale(hardest.data(), factor(hard), hardest.size(), hardest.data());
  return {result.loss, 0};
}

ExampleLoss::Result ExampleLoss::Sigmoid(const Scores& scores) const {
  float* negatives = scores.negatives.data();
  const size_t count = scores.negatives.size();
  const double share = 1.0 / num_samples_;
  auto [loss, slope] =
      simd::Sigmoids(negatives, scores.biases, scores.multiplicities, count);
  simd::Scale(negatives, share, count, negatives);

  const double label =
      objective_.divide_labels ? 1.0 / scores.positives.size() : 1;
  for (size_t i = 0; i < scores.positives.size(); ++i) {
    const double logit =
        double{scores.positives[i]} + Bias(scores.positive_log_counts[i]);
    const double small = std::exp(-std::abs(logit));
    const double excess = (logit > 0 ? 1 : small) / (1 + small) - label;
    loss += std::max(logit, 0.0) - logit * label + std::log1p(small);
    slope += excess;
    scores.positives[i] = excess * share;
  }
  return {static_cast<float>(loss * share), static_cast<float>(slope * share)};
}

}  // namespace carls
