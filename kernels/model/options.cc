#include "kernels/model/options.h"

#include <cmath>
#include <limits>
#include <utility>

#include "kernels/base/random.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

// Box-Muller on 23 random bits reaches 5.8 deviations.
constexpr double kMostDeviations = 6;

// Fills `row` with the pairs that convert(u, v) makes of two uniform numbers.
template <class Convert>
void FillPairs(Random random, absl::Span<float> row, const Convert& convert) {
  const auto uniform = [](uint32_t bits) {
    return (static_cast<int32_t>(bits >> 9) + 0.5f) * 0x1p-23f;
  };
  for (size_t i = 0; i < row.size(); i += 2) {
    const uint64_t bits = random.Bits();
    const auto [first, second] = convert(uniform(bits), uniform(bits >> 32));
    row[i] = first;
    if (i + 1 < row.size()) row[i + 1] = second;
  }
}

void Require(absl::string_view name, float value, bool holds = true,
             absl::string_view rule = "") {
  if (std::isfinite(value) && holds) return;
  Refuse(name, " is ", value, ", but must be finite in float32",
         rule.empty() ? "" : " and ", rule, ".");
}

void RequireNotNegative(absl::string_view name, float value) {
  Require(name, value, value >= 0, "at least 0");
}

}  // namespace

void Initializer::Fill(uint64_t seed, uint64_t fingerprint,
                       absl::Span<float> row) const {
  const Random random =
      RandomStream(seed, Stream::kInitialValues).Fork(fingerprint);
  switch (kind) {
    case Kind::kConstant:
      return FillWithMean(row);
    case Kind::kUniform:
      return FillPairs(
          random, row,
          [from = double{low}, width = double{high} - low](float u, float v) {
            return std::pair<float, float>(from + u * width, from + v * width);
          });
    case Kind::kNormal:
      return FillPairs(random, row, [this](float u, float v) {
        const float radius = stddev * std::sqrt(-2 * std::log(u));
        const float angle = 6.2831853f * v;
        return std::pair(mean + radius * std::cos(angle),
                         mean + radius * std::sin(angle));
      });
  }
}

void Initializer::FillWithMean(absl::Span<float> row) const {
  if (!values.empty()) {
    std::copy(values.begin(), values.end(), row.begin());
  } else {
    std::fill(row.begin(), row.end(),
              kind == Kind::kUniform ? low / 2 + high / 2 : mean);
  }
}

double Initializer::Bound() const {
  return std::max<double>({simd::MaxAbs(values.data(), values.size()),
                           std::abs(low), std::abs(high),
                           std::abs(mean) + kMostDeviations * stddev});
}

void CheckFinite(absl::string_view name, float value) { Require(name, value); }

void CheckHeld(absl::string_view what, double value, ValueType type) {
  if (Holds(type, std::abs(value))) return;
  Refuse(what, " ", value, ", which would overflow ", NameOf(type),
         ". It holds up to ", LargestOf(type), ".");
}

void CheckPositive(absl::string_view name, float value) {
  Require(name, value, IsPositive(value), "above 0");
}

void CheckShare(absl::string_view name, float value) {
  Require(name, value, IsPositive(value) && value <= 1,
          "above 0 and at most 1");
}

void Check(const Initializer& initializer) {
  for (float value : initializer.values)
    Require("One of the initializer's values", value);
  Require("low", initializer.low);
  Require("high", initializer.high, initializer.high >= initializer.low,
          absl::StrCat("at least low, ", initializer.low));
  Require("mean", initializer.mean);
  RequireNotNegative("stddev", initializer.stddev);
  Require("stddev", initializer.stddev,
          initializer.Bound() <= std::numeric_limits<float>::max(),
          "small enough for the values drawn to be so too");
}

void Check(const Optimizer& optimizer) {
  CheckPositive("learning_rate", optimizer.learning_rate);
  for (const auto& [name, beta] : {std::pair("beta_1", optimizer.beta_1),
                                   std::pair("beta_2", optimizer.beta_2)}) {
    Require(name, beta, beta >= 0 && beta < 1, "from 0 to below 1");
  }
  RequireNotNegative("weight_decay", optimizer.weight_decay);
  CheckPositive("clip_norm", optimizer.clip_norm.value_or(1));
  RequireNotNegative(optimizer.rule == Optimizer::Rule::kFtrl
                         ? "initial_accumulator_value"
                         : "initial_accumulator",
                     optimizer.initial_accumulator);
  const Optimizer::Ftrl& ftrl = optimizer.ftrl;
  Require("learning_rate_power", ftrl.learning_rate_power,
          ftrl.learning_rate_power <= 0, "at most 0");
  for (const auto& [name, value] :
       {std::pair("l1_regularization_strength", ftrl.l1),
        std::pair("l2_regularization_strength", ftrl.l2),
        std::pair("l2_shrinkage_regularization_strength", ftrl.l2_shrinkage),
        std::pair("beta", ftrl.beta)})
    RequireNotNegative(name, value);
  RequireNotNegative("epsilon", optimizer.epsilon);
}

void Check(const TableOptions& options) {
  CheckRange("dim", options.dim, 1, kMaxDim);
  CheckRange("The length of padding_key", options.padding_key.size(), 0,
             kMaxKeyBytes);
  CheckRange("min_count", options.min_count, 1, kMaxMinCount);
  CheckRange("max_size", options.max_size.value_or(1), 1, kMaxRows);
  if (!IsSketchSize(options.sketch_bytes)) {
    Refuse("sketch_bytes is ", options.sketch_bytes,
           ", but must be a power of two between ", kLeastSketchBytes, " and ",
           kMostSketchBytes, ".");
  }
  const int64_t constants = options.initializer.values.size();
  if (constants != 0 && constants != options.dim) {
    Refuse("The constant initializer has ", constants, " values, but dim is ",
           options.dim, ".");
  }
  Check(options.initializer);
  CheckHeld("The initializer reaches", options.initializer.Bound(),
            options.value_type);
  Check(options.optimizer);
}

void Check(const Objective& objective) {
  Require("offset", objective.offset.value_or(0));
}

void Check(const Sampler& sampler) {
  Require("power", sampler.power, std::abs(sampler.power) <= kMaxPower,
          absl::StrCat("between ", -kMaxPower, " and ", kMaxPower));
}

}  // namespace carls
