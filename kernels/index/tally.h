// An approximate search visits the cells whose mean score, plus some number of
// their deviations, reaches the k-th best so far. That number is its caution,
// and comes in steps. If much of its answer then lies on the rim, in cells that
// it only just visited, more lies beyond: it adds kRimSteps, and goes on.
#pragma once

#include <array>

namespace carls {

inline constexpr int kCautionSteps = 192;
inline constexpr int kRimSteps = 5;

float CautionAt(int step);
// The first step with at least this caution, or kCautionSteps.
int StepFor(float caution);

// What one exact answer shows.
struct Audit {
  using Curve = std::array<float, kCautionSteps + 1>;

  // The same figures for a search that starts at each step, summed up to the
  // step at which it ends.
  Audit Outcomes(float most_on_rim) const;

  // At each step: the share of the answer that it is the first to find, and the
  // share of an exact search's rows that it is the first to visit.
  Curve found = {};
  Curve visited = {};
};

// What real searches have missed, beside what their audits foretold. Both are
// in multiples of what the target allows.
struct Comparison {
  // The one over the other, as if some more searches had shown `prior`.
  float Factor(float prior) const;

  float foretold = 0, missed = 0;
};

// What some audits say of a search that starts at each step. The older ones
// count for less. The step kCautionSteps stands for the exact scan.
class Tally {
 public:
  using Curve = Audit::Curve;

  float audits() const { return audits_; }
  void Add(const Audit& outcomes);
  // Notes what a real search missed, beside what its audit foretold. It mostly
  // misses less: it visits some cells before it knows that it need not.
  void Compare(float foretold, float missed, float recall);
  const Comparison& comparison() const { return comparison_; }
  void Fade(float factor);

  // The mean share of an answer that is missed. It never rises with the step.
  // `prior` is the Factor of like queries.
  Curve Misses(float prior) const;
  // The variance of that mean.
  float Uncertainty(int step) const;
  // The time taken, in that of visiting all rows.
  Curve Costs(float scan_cost) const;

 private:
  float audits_ = 0;
  Comparison comparison_;
  std::array<float, kCautionSteps> missed_ = {};
  std::array<float, kCautionSteps> missed_squares_ = {};
  std::array<float, kCautionSteps> visited_ = {};
};

}  // namespace carls
