// Random values, and comparisons of numbers and of distributions.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "gtest/gtest.h"
#include "kernels/base/random.h"
#include "kernels/simd/instruction_set.h"

namespace carls::test {

using Floats = std::vector<float>;
using Doubles = std::vector<double>;

inline double Normal(Random& random) {
  const double radius = std::sqrt(2 * random.Exponential());
  return radius * std::cos(2 * M_PI * random.Uniform());
}

inline Floats Gaussian(size_t count, uint64_t seed, double deviation = 1) {
  Random random(seed);
  Floats values(count);
  for (float& value : values) value = deviation * Normal(random);
  return values;
}

inline double Dot(const float* a, const float* b, size_t dim) {
  double sums[4] = {};
  size_t i = 0;
  for (; i + 4 <= dim; i += 4) {
    for (size_t lane = 0; lane < 4; ++lane)
      sums[lane] += double{a[i + lane]} * b[i + lane];
  }
  for (; i < dim; ++i) sums[0] += double{a[i]} * b[i];
  return sums[0] + sums[1] + sums[2] + sums[3];
}

// A row of zeros counts as having norm 1, as it does in a cosine.
inline double NormOr1(const float* row, size_t dim) {
  const double square = Dot(row, row, dim);
  return square == 0 ? 1 : std::sqrt(square);
}

inline double LogSumExp(const Doubles& logits) {
  double most = -HUGE_VAL, sum = 0;
  for (double logit : logits) most = std::max(most, logit);
  if (most == -HUGE_VAL) return most;
  for (double logit : logits) sum += std::exp(logit - most);
  return most + std::log(sum);
}

// By a central difference.
inline double SlopeOf(absl::FunctionRef<double()> function, double& argument) {
  constexpr double kStep = 1e-5;
  const double middle = argument;
  argument = middle + kStep;
  const double above = function();
  argument = middle - kStep;
  const double below = function();
  argument = middle;
  return (above - below) / (2 * kStep);
}

// The tolerance is relative to the largest expected value, or to `least`.
template <class Found = Doubles, class Expected = Doubles>
::testing::AssertionResult AreClose(const Found& found,
                                    const Expected& expected,
                                    double tolerance = 1e-5, double least = 0) {
  if (found.size() != expected.size()) {
    return ::testing::AssertionFailure()
           << found.size() << " values, not " << expected.size();
  }
  double scale = least;
  for (double value : expected)
    scale = std::max(scale, std::isfinite(value) ? std::abs(value) : 0);
  for (size_t i = 0; i < found.size(); ++i) {
    const double ours = found[i], theirs = expected[i];
    if (ours == theirs || std::abs(ours - theirs) <= tolerance * scale)
      continue;
    return ::testing::AssertionFailure()
           << "value " << i << " is " << ours << ", not " << theirs;
  }
  return ::testing::AssertionSuccess();
}

// Of independent observations.
class Moments {
 public:
  void Add(double value) {
    ++count_;
    sum_ += value;
    squares_ += value * value;
  }
  double mean() const { return sum_ / count_; }
  double deviation() const {
    return std::sqrt(std::max(squares_ / count_ - mean() * mean(), 0.0));
  }
  // How many standard errors the mean is from `truth`.
  double ErrorsFrom(double truth) const {
    return std::abs(mean() - truth) * std::sqrt(count_) / deviation();
  }

 private:
  double count_ = 0, sum_ = 0, squares_ = 0;
};

// Whether Pearson's statistic is within five deviations of its mean.
inline ::testing::AssertionResult AreDrawnFrom(const Doubles& counts,
                                               const Doubles& probabilities) {
  double total = 0, statistic = 0;
  for (double count : counts) total += count;
  for (size_t i = 0; i < counts.size(); ++i) {
    const double expected = total * probabilities[i];
    statistic += std::pow(counts[i] - expected, 2) / expected;
  }
  const double freedom = counts.size() - 1;
  return ::testing::AssertionResult(statistic <
                                    freedom + 5 * std::sqrt(2 * freedom))
         << "the statistic is " << statistic << " for " << counts.size();
}

// A table that is searched must be made inside `body`.
inline void OnEachInstructionSet(absl::FunctionRef<void()> body) {
  const std::string before = simd::InstructionSet();
  for (const std::string& name : simd::SupportedInstructionSets()) {
    SCOPED_TRACE(name);
    simd::UseInstructionSet(name);
    EXPECT_EQ(simd::InstructionSet(), name);
    body();
  }
  simd::UseInstructionSet(before);
}

// An array at an odd address, between NaNs. A kernel that reads past an end
// gets a NaN, and one that writes there fails the test.
class Fenced {
 public:
  explicit Fenced(const Floats& values) : all_(kFence, NAN) {
    all_.insert(all_.end(), values.begin(), values.end());
    all_.resize(all_.size() + kFence, NAN);
  }
  ~Fenced() {
    for (size_t i = 0; i < kFence; ++i) {
      if (!std::isnan(all_[i]) || !std::isnan(all_.rbegin()[i]))
        ADD_FAILURE() << "A write beside " << values().size() << " values.";
    }
  }

  float* data() { return &all_[kFence]; }
  Floats values() const { return {all_.begin() + kFence, all_.end() - kFence}; }

 private:
  static constexpr size_t kFence = 17;
  Floats all_;
};

// Around the lengths of all vectors and of their unrolled loops.
inline constexpr size_t kAwkwardLengths[] = {
    1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 130, 1025, 2100};

}  // namespace carls::test
