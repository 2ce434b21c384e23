// An approximate search visits the cells whose mean score, plus some number of
// their deviations, reaches the k-th best so far. That number is its caution,
// and comes in steps. If much of its answer then lies on the rim, in cells that
// it only just visited, more lies beyond: it adds kRimSteps, and goes on.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace carls {

inline constexpr float kLeastCaution = 0.25;

inline constexpr float kStepsToDouble = 24;

inline constexpr int kCautionSteps = 192;
inline constexpr int kRimSteps = 5;

inline float CautionAt(int step) {
  return kLeastCaution * std::exp2(step / kStepsToDouble);
}

// The first step with at least this caution, or kCautionSteps.
inline int StepFor(float caution) {
  if (caution <= kLeastCaution) return 0;
  const float step = kStepsToDouble * std::log2(caution / kLeastCaution);
  return step < kCautionSteps ? std::ceil(step) : kCautionSteps;
}

// What one exact answer shows.
struct Audit {
  using Curve = std::array<float, kCautionSteps + 1>;

  // The same figures for a search that starts at each step, summed up to the
  // step at which it ends.
  Audit Outcomes(float most_on_rim) const {
    Audit sums;
    std::partial_sum(found.begin(), found.end(), sums.found.begin());
    std::partial_sum(visited.begin(), visited.end(), sums.visited.begin());
    for (int step = kCautionSteps - kRimSteps - 1; step >= 0; --step) {
      const float inside = step < kRimSteps ? 0 : sums.found[step - kRimSteps];
      if (sums.found[step] - inside <= most_on_rim) continue;
      sums.found[step] = sums.found[step + kRimSteps];
      sums.visited[step] = sums.visited[step + kRimSteps];
    }
    return sums;
  }

  // At each step: the share of the answer that it is the first to find, and the
  // share of an exact search's rows that it is the first to visit.
  Curve found = {};
  Curve visited = {};
};

// What real searches have missed, beside what their audits foretold. Both are
// in multiples of what the target allows.
struct Comparison {
  // The one over the other, as if some more searches had shown `prior`.
  float Factor(float prior) const {
    constexpr float kWeight = 16, kLeast = 0.3;
    return std::max((missed + kWeight * prior) / (foretold + kWeight), kLeast);
  }

  float foretold = 0, missed = 0;
};

// What some audits say of a search that starts at each step. The older ones
// count for less. The step kCautionSteps stands for the exact scan.
class Tally {
 public:
  using Curve = Audit::Curve;

  float audits() const { return audits_; }
  void Add(const Audit& outcomes) {
    constexpr float kMostAudits = 512;
    if (++audits_ > kMostAudits) Fade(1 - 1 / kMostAudits);
    for (int step = 0; step < kCautionSteps; ++step) {
      const float missed = outcomes.found.back() - outcomes.found[step];
      missed_[step] += missed;
      missed_squares_[step] += missed * missed;
      visited_[step] += outcomes.visited[step];
    }
  }

  // Notes what a real search missed, beside what its audit foretold. It mostly
  // misses less: it visits some cells before it knows that it need not.
  void Compare(float foretold, float missed, float recall) {
    comparison_.foretold += foretold / (1 - recall);
    comparison_.missed += missed / (1 - recall);
  }

  const Comparison& comparison() const { return comparison_; }
  void Fade(float factor) {
    for (float* sum : {&audits_, &comparison_.foretold, &comparison_.missed})
      *sum *= factor;
    for (auto* sums : {&missed_, &missed_squares_, &visited_}) {
      for (float& sum : *sums) sum = sum < 1e-9f ? 0 : sum * factor;
    }
  }

  // The mean share of an answer that is missed. It never rises with the step.
  // `prior` is the Factor of like queries.
  Curve Misses(float prior) const {
    const float factor = comparison_.Factor(prior);
    Curve misses = {};
    for (int step = kCautionSteps - 1; step >= 0; --step)
      misses[step] =
          std::max(misses[step + 1], factor * missed_[step] / audits_);
    return misses;
  }

  // The variance of that mean.
  float Uncertainty(int step) const {
    if (step == kCautionSteps) return 0;
    // The next query may miss this share of its answer, though none has so far.
    constexpr float kUnseenMiss = 0.25;
    const float squares = missed_squares_[step] + kUnseenMiss * kUnseenMiss -
                          missed_[step] * missed_[step] / audits_;
    return std::max(squares, 0.0f) / (audits_ * audits_);
  }

  // The time taken, in that of visiting all rows.
  Curve Costs(float scan_cost) const {
    Curve costs;
    for (int step = 0; step < kCautionSteps; ++step)
      costs[step] = visited_[step] / audits_;
    costs.back() = scan_cost;
    return costs;
  }

 private:
  float audits_ = 0;
  Comparison comparison_;
  std::array<float, kCautionSteps> missed_ = {};
  std::array<float, kCautionSteps> missed_squares_ = {};
  std::array<float, kCautionSteps> visited_ = {};
};

}  // namespace carls
