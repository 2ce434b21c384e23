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

int StrictnessOf(float recall) { return std::lround(-std::log2(1 - recall)); }

float MostOnRim(float recall) {
  // Of the misses allowed. Less makes hard queries cost much more than they
  // gain.
  constexpr float kMultiple = 3;
  return kMultiple * std::exp2(-1.0f * StrictnessOf(recall));
}

void Tally::Fade(float factor) {
  audits_ *= factor;
  for (auto* sums : {&missed_, &missed_squares_, &visited_}) {
    for (float& sum : *sums) sum = sum < 1e-9f ? 0 : sum * factor;
  }
}

void Tally::Add(const Audit& audit, float recall) {
  constexpr float kMostAudits = 512;
  if (++audits_ > kMostAudits) Fade(1 - 1 / kMostAudits);
  Curve found, visited;
  std::partial_sum(audit.found.begin(), audit.found.end(), found.begin());
  std::partial_sum(audit.visited.begin(), audit.visited.end(), visited.begin());
  const float most_on_rim = MostOnRim(recall);
  // Where a search that starts at each step ends.
  std::array<int, kCautionSteps> ends;
  for (int step = kCautionSteps - 1; step >= 0; --step) {
    const float on_rim =
        found[step] - (step < kRimSteps ? 0 : found[step - kRimSteps]);
    const bool goes_on =
        on_rim > most_on_rim && step + kRimSteps < kCautionSteps;
    const int end = ends[step] = goes_on ? ends[step + kRimSteps] : step;
    const float missed = found.back() - found[end];
    missed_[step] += missed;
    missed_squares_[step] += missed * missed;
    visited_[step] += visited[end];
  }
}

Tally::Curve Tally::Risks() const {
  // The misses are taken to be so many standard errors above their mean, and
  // one more query to have missed this share of its answer.
  constexpr float kErrors = 0.5, kUnseenMiss = 0.25;
  Curve risks = {};
  for (int step = kCautionSteps - 1; step >= 0; --step) {
    const float mean = Missed(step);
    const float variance =
        std::max(missed_squares_[step] / audits_ - mean * mean, 0.0f);
    risks[step] = std::max(
        risks[step + 1],
        mean + kErrors * std::sqrt(variance / audits_) + kUnseenMiss / audits_);
  }
  return risks;
}

Tally::Curve Tally::Costs() const {
  // A scan reads its rows in order, and for all queries at once.
  constexpr float kScanCost = 0.5;
  Curve costs;
  for (int step = 0; step < kCautionSteps; ++step)
    costs[step] = visited_[step] / audits_;
  costs.back() = kScanCost;
  return costs;
}

}  // namespace carls
