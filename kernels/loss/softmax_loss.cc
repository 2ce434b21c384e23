#include "kernels/loss/softmax_loss.h"

#include <utility>

#include "absl/container/fixed_array.h"
#include "absl/container/inlined_vector.h"

namespace carls {
namespace {

using Doubles = absl::FixedArray<double, 16>;

// In another's term, a positive counts in full until its weight times its
// variance is this share of that term's sum. Beyond, it grows as a logarithm,
// as the pull of a key that is seldom drawn does.
constexpr double kDampedFrom = 0.5;
// Only the heaviest are damped, so that the time is linear in the positives.
constexpr size_t kMostDamped = 16;

double LogAddExp(double a, double b) {
  if (b == -HUGE_VAL) return a;
  return std::max(a, b) + std::log1p(std::exp(-std::abs(a - b)));
}

// others[i] = the sum of all values but the i-th. Subtracting from the total
// would lose the small ones beside a large one.
void SumOthers(const Doubles& values, Doubles& others) {
  double before = 0;
  for (size_t i = 0; i < values.size(); before += values[i++])
    others[i] = before;
  double after = 0;
  for (size_t i = values.size(); i-- > 0; after += values[i])
    others[i] += after;
}

struct Heavy {
  double log_weight;  // Its score plus the log of its variance.
  size_t place;
};

// The positives that are damped in a term whose sum is exp(least_log_sum).
absl::InlinedVector<Heavy, kMostDamped> FindHeavy(
    absl::Span<const float> scores,
    absl::Span<const PositiveCorrection> corrections, double least_log_sum) {
  absl::InlinedVector<Heavy, kMostDamped> heavy;
  for (size_t i = 0; i < scores.size(); ++i) {
    const double log_weight = scores[i] + std::log(corrections[i].variance);
    if (log_weight > least_log_sum + std::log(kDampedFrom))
      heavy.push_back({log_weight, i});
  }
  if (heavy.size() > kMostDamped) {
    std::partial_sort(heavy.begin(), heavy.begin() + kMostDamped, heavy.end(),
                      [](Heavy a, Heavy b) {
                        return std::pair(-a.log_weight, a.place) <
                               std::pair(-b.log_weight, b.place);
                      });
    heavy.resize(kMostDamped);
  }
  return heavy;
}

// The damped exp(log_ratio), and its derivative by log_ratio.
std::pair<double, double> Damp(double log_ratio) {
  if (log_ratio <= std::log(kDampedFrom))
    return {std::exp(log_ratio), std::exp(log_ratio)};
  const double log_grown = LogAddExp(log_ratio, std::log(1 - kDampedFrom));
  return {kDampedFrom + log_grown, std::exp(log_ratio - log_grown)};
}

SoftmaxResult OfOnePositive(float& score, double own, simd::ExpSum negatives) {
  const double logit = score + own;
  const double shift = std::max<double>(logit, negatives.shift);
  const double negative_scale = std::exp(negatives.shift - shift);
  const double rest = negatives.sum * negative_scale;
  const double total = std::exp(logit - shift) + rest;
  score = -rest / total;
  return {static_cast<float>(std::log(total) - (logit - shift)),
          static_cast<float>(negative_scale / total)};
}

}  // namespace

SoftmaxResult SoftmaxLoss(absl::Span<float> positives,
                          absl::Span<const PositiveCorrection> corrections,
                          simd::ExpSum negatives) {
  const size_t count = positives.size();
  if (count == 1)
    return OfOnePositive(positives[0], corrections[0].own, negatives);

  // A term's sum starts with its own positive and the negatives.
  const double log_negatives = negatives.shift + std::log(negatives.sum);
  Doubles log_sums(count, 0.0);
  for (size_t i = 0; i < count; ++i)
    log_sums[i] = LogAddExp(positives[i] + corrections[i].own, log_negatives);
  const auto heavy =
      FindHeavy(positives, corrections,
                *std::min_element(log_sums.begin(), log_sums.end()));

  // The other positives are summed once for all terms, over exp(shift).
  Doubles light(positives.begin(), positives.end()), others(count);
  for (const Heavy& positive : heavy) light[positive.place] = -HUGE_VAL;
  const double most = *std::max_element(light.begin(), light.end());
  const double shift = most == -HUGE_VAL ? log_sums[0] : most;
  for (double& weight : light) weight = std::exp(weight - shift);
  SumOthers(light, others);

  Doubles slopes(count, 0.0), inverses(count);
  double loss = 0, negative_factor = 0;
  for (size_t i = 0; i < count; ++i) {
    // In units of the term's first sum.
    double damped = 0, pull = 0, pulls[kMostDamped] = {};
    for (size_t h = 0; h < heavy.size(); ++h) {
      if (heavy[h].place == i) continue;
      const auto [weight, slope] = Damp(heavy[h].log_weight - log_sums[i]);
      const double variance = corrections[heavy[h].place].variance;
      damped += weight / variance;
      pull += pulls[h] = slope / variance;
    }
    const double log_others = shift + std::log(others[i]);
    const double log_total =
        LogAddExp(log_sums[i] + std::log1p(damped), log_others);
    loss += log_total - (positives[i] + corrections[i].own);

    const double unit = std::exp(log_sums[i] - log_total);
    const double to_negatives =
        std::exp(negatives.shift - log_total) * (1 + damped - pull);
    negative_factor += to_negatives;
    for (size_t h = 0; h < heavy.size(); ++h)
      slopes[heavy[h].place] += unit * pulls[h];
    // A term's derivatives add up to zero.
    slopes[i] -= to_negatives * negatives.sum + unit * pull +
                 std::exp(log_others - log_total);
    inverses[i] = most == -HUGE_VAL ? 0 : std::exp(shift - log_total);
  }
  SumOthers(inverses, others);
  for (size_t i = 0; i < count; ++i)
    positives[i] = (slopes[i] + light[i] * others[i]) / count;
  return {static_cast<float>(loss / count),
          static_cast<float>(negative_factor / count)};
}

}  // namespace carls
