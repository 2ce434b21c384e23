#include "kernels/index/tally.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace carls {
namespace {

constexpr float kLeastCaution = 0.25;
constexpr float kStepsToDouble = 24;

}  // namespace

float CautionAt(int step) {
  return kLeastCaution * std::exp2(step / kStepsToDouble);
}

int StepFor(float caution) {
  if (caution <= kLeastCaution) return 0;
  const float step = kStepsToDouble * std::log2(caution / kLeastCaution);
  return step < kCautionSteps ? std::ceil(step) : kCautionSteps;
}

Audit Audit::Outcomes(float most_on_rim) const {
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

void Tally::Fade(float factor) {
  for (float* sum : {&audits_, &comparison_.foretold, &comparison_.missed})
    *sum *= factor;
  for (auto* sums : {&missed_, &missed_squares_, &visited_}) {
    for (float& sum : *sums) sum = sum < 1e-9f ? 0 : sum * factor;
  }
}

void Tally::Add(const Audit& outcomes) {
  constexpr float kMostAudits = 512;
  if (++audits_ > kMostAudits) Fade(1 - 1 / kMostAudits);
  for (int step = 0; step < kCautionSteps; ++step) {
    const float missed = outcomes.found.back() - outcomes.found[step];
    missed_[step] += missed;
    missed_squares_[step] += missed * missed;
    visited_[step] += outcomes.visited[step];
  }
}

void Tally::Compare(float foretold, float missed, float recall) {
  comparison_.foretold += foretold / (1 - recall);
  comparison_.missed += missed / (1 - recall);
}

float Comparison::Factor(float prior) const {
  constexpr float kWeight = 16, kLeast = 0.3;
  return std::max((missed + kWeight * prior) / (foretold + kWeight), kLeast);
}

Tally::Curve Tally::Misses(float prior) const {
  const float factor = comparison_.Factor(prior);
  Curve misses = {};
  for (int step = kCautionSteps - 1; step >= 0; --step)
    misses[step] = std::max(misses[step + 1], factor * missed_[step] / audits_);
  return misses;
}

float Tally::Uncertainty(int step) const {
  if (step == kCautionSteps) return 0;
  // The next query may miss this share of its answer, though none has so far.
  constexpr float kUnseenMiss = 0.25;
  const float squares = missed_squares_[step] + kUnseenMiss * kUnseenMiss -
                        missed_[step] * missed_[step] / audits_;
  return std::max(squares, 0.0f) / (audits_ * audits_);
}

Tally::Curve Tally::Costs(float scan_cost) const {
  Curve costs;
  for (int step = 0; step < kCautionSteps; ++step)
    costs[step] = visited_[step] / audits_;
  costs.back() = scan_cost;
  return costs;
}

}  // namespace carls
