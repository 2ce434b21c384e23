#include "kernels/model/options.h"

#include <limits>

#include "kernels/base/status.h"

namespace carls {
namespace {

absl::Status Require(absl::string_view name, float value, bool holds = true,
                     absl::string_view rule = "") {
  if (std::isfinite(value) && holds) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(name, " is ", value, ", but must be finite in float32",
                   rule.empty() ? "" : " and ", rule, "."));
}

absl::Status RequireNotNegative(absl::string_view name, float value) {
  return Require(name, value, value >= 0, "at least 0");
}

}  // namespace

absl::Status CheckFinite(absl::string_view name, float value) {
  return Require(name, value);
}

absl::Status CheckHeld(absl::string_view what, double value, ValueType type) {
  if (Holds(type, std::abs(value))) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(what, " ", value, ", which would overflow ", NameOf(type),
                   ". It holds up to ", LargestOf(type), "."));
}

absl::Status CheckPositive(absl::string_view name, float value) {
  // TensorFlow's threads take a denormal for zero.
  return Require(name, value, value >= std::numeric_limits<float>::min(),
                 "above 0");
}

absl::Status CheckShare(absl::string_view name, float value) {
  return Require(name, value,
                 value >= std::numeric_limits<float>::min() && value <= 1,
                 "above 0 and at most 1");
}

absl::Status Check(const Initializer& initializer) {
  for (float value : initializer.values) {
    CARLS_RETURN_IF_ERROR(Require("One of the initializer's values", value));
  }
  CARLS_RETURN_IF_ERROR(Require("low", initializer.low));
  CARLS_RETURN_IF_ERROR(
      Require("high", initializer.high, initializer.high >= initializer.low,
              absl::StrCat("at least low, ", initializer.low)));
  CARLS_RETURN_IF_ERROR(Require("mean", initializer.mean));
  CARLS_RETURN_IF_ERROR(RequireNotNegative("stddev", initializer.stddev));
  return Require("stddev", initializer.stddev,
                 initializer.Bound() <= std::numeric_limits<float>::max(),
                 "small enough for the values drawn to be so too");
}

absl::Status Check(const Optimizer& optimizer) {
  CARLS_RETURN_IF_ERROR(
      CheckPositive("learning_rate", optimizer.learning_rate));
  for (const auto& [name, beta] : {std::pair("beta_1", optimizer.beta_1),
                                   std::pair("beta_2", optimizer.beta_2)}) {
    CARLS_RETURN_IF_ERROR(
        Require(name, beta, beta >= 0 && beta < 1, "from 0 to below 1"));
  }
  CARLS_RETURN_IF_ERROR(
      RequireNotNegative("weight_decay", optimizer.weight_decay));
  CARLS_RETURN_IF_ERROR(
      CheckPositive("clip_norm", optimizer.clip_norm.value_or(1)));
  CARLS_RETURN_IF_ERROR(RequireNotNegative(
      optimizer.rule == Optimizer::Rule::kFtrl ? "initial_accumulator_value"
                                               : "initial_accumulator",
      optimizer.initial_accumulator));
  const Optimizer::Ftrl& ftrl = optimizer.ftrl;
  CARLS_RETURN_IF_ERROR(Require("learning_rate_power", ftrl.learning_rate_power,
                                ftrl.learning_rate_power <= 0, "at most 0"));
  for (const auto& [name, value] :
       {std::pair("l1_regularization_strength", ftrl.l1),
        std::pair("l2_regularization_strength", ftrl.l2),
        std::pair("l2_shrinkage_regularization_strength", ftrl.l2_shrinkage),
        std::pair("beta", ftrl.beta)})
    CARLS_RETURN_IF_ERROR(RequireNotNegative(name, value));
  return RequireNotNegative("epsilon", optimizer.epsilon);
}

absl::Status Check(const TableOptions& options) {
  CARLS_RETURN_IF_ERROR(CheckRange("dim", options.dim, 1, kMaxDim));
  CARLS_RETURN_IF_ERROR(CheckRange("The length of padding_key",
                                   options.padding_key.size(), 0,
                                   kMaxKeyBytes));
  CARLS_RETURN_IF_ERROR(
      CheckRange("min_count", options.min_count, 1, kMaxMinCount));
  CARLS_RETURN_IF_ERROR(
      CheckRange("max_size", options.max_size.value_or(1), 1, kMaxRows));
  if (!IsSketchSize(options.sketch_bytes)) {
    return absl::InvalidArgumentError(
        absl::StrCat("sketch_bytes is ", options.sketch_bytes,
                     ", but must be a power of two between ", kLeastSketchBytes,
                     " and ", kMostSketchBytes, "."));
  }
  const int64_t constants = options.initializer.values.size();
  if (constants != 0 && constants != options.dim) {
    return absl::InvalidArgumentError(
        absl::StrCat("The constant initializer has ", constants,
                     " values, but dim is ", options.dim, "."));
  }
  CARLS_RETURN_IF_ERROR(Check(options.initializer));
  CARLS_RETURN_IF_ERROR(CheckHeld("The initializer reaches",
                                  options.initializer.Bound(),
                                  options.value_type));
  return Check(options.optimizer);
}

absl::Status Check(const Objective& objective) {
  return Require("offset", objective.offset.value_or(0));
}

absl::Status Check(const Sampler& sampler) {
  return Require("power", sampler.power, std::abs(sampler.power) <= kMaxPower,
                 absl::StrCat("between ", -kMaxPower, " and ", kMaxPower));
}

}  // namespace carls
