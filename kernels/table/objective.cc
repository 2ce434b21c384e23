#include "kernels/table/objective.h"

#include <algorithm>
#include <cmath>

#include "absl/container/fixed_array.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

// others[i] = the sum of all values but the i-th. Subtracting from the total
// would lose the small ones beside a large one.
void SumOthers(const absl::FixedArray<double>& values,
               absl::FixedArray<double>& others) {
  double before = 0;
  for (size_t i = 0; i < values.size(); before += values[i++])
    others[i] = before;
  double after = 0;
  for (size_t i = values.size(); i-- > 0; after += values[i])
    others[i] += after;
}

}  // namespace

SoftmaxResult SoftmaxLoss(absl::Span<float> positives, const float* log_counts,
                          simd::ExpSum negatives) {
  const size_t count = positives.size();
  const double shift = std::max(
      negatives.shift, *std::max_element(positives.begin(), positives.end()));
  const double negative_scale = std::exp(negatives.shift - shift);

  absl::FixedArray<double> plain(count), others(count), inverses(count),
      missed(count);
  for (size_t i = 0; i < count; ++i) plain[i] = std::exp(positives[i] - shift);
  SumOthers(plain, others);
  double loss = 0;
  double inverse_sum = 0;
  for (size_t i = 0; i < count; ++i) {
    const double logit =
        positives[i] - shift - (log_counts ? log_counts[i] : 0);
    const double rest = others[i] + negatives.sum * negative_scale;
    const double total = std::exp(logit) + rest;
    loss += std::log(total) - logit;
    inverses[i] = 1 / total;
    missed[i] = rest / total;
    inverse_sum += inverses[i];
  }
  SumOthers(inverses, others);
  for (size_t i = 0; i < count; ++i) {
    positives[i] = (plain[i] * others[i] - missed[i]) / count;
  }
  return {static_cast<float>(loss / count),
          static_cast<float>(negative_scale * inverse_sum / count)};
}

ExampleLoss::ExampleLoss(const Objective& objective, size_t num_samples,
                         int64_t table_size)
    : objective_(objective),
      num_samples_(num_samples),
      offset_(objective.offset.value_or(
          objective.correct ? -std::log(std::max<int64_t>(table_size, 1))
                            : 0)) {}

float ExampleLoss::Bias(float log_count, float multiplicity) const {
  if (objective_.kind == Objective::Kind::kSigmoid) {
    return objective_.correct ? offset_ - log_count : offset_;
  }
  return multiplicity == 1 ? -log_count : std::log(multiplicity) - log_count;
}

ExampleLoss::Result ExampleLoss::Differentiate(const Scores& scores) const {
  if (objective_.kind == Objective::Kind::kSigmoid) return Sigmoid(scores);
  float* negatives = scores.negatives.data();
  const size_t count = scores.negatives.size();
  const SoftmaxResult result =
      SoftmaxLoss(scores.positives, scores.positive_log_counts,
                  simd::Exponentiate(negatives, scores.biases, count));
  simd::Scale(negatives, result.negative_factor, count, negatives);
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
