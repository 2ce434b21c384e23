// The optimizers' update rules.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "kernels/simd/value_type.h"

namespace carls::simd {

struct Optimizer {
  // Saved tables hold these numbers.
  enum class Rule {
    kSgd = 0,
    kAdagrad = 1,
    kRowwiseAdagrad = 2,
    kAdam = 3,
    kFtrl = 4,
    kLast = kFtrl
  };

  Rule rule = Rule::kSgd;
  float learning_rate = 0;
  // What the sums of squares start at. All other state starts at 0.
  float initial_accumulator = 0;
  float epsilon = 0;
  float beta_1 = 0;
  float beta_2 = 0;
  float weight_decay = 0;
  // Not for UpdateRows, which sees only a part of a step.
  std::optional<float> clip_norm = std::nullopt;
  // Keras's arguments of these names.
  struct Ftrl {
    float learning_rate_power, l1, l2, l2_shrinkage, beta;
  };
  Ftrl ftrl = {};

  // The floats of state that go with a row of `dim` values. Adam's are m, then
  // v, and FTRL's the linear terms, then the accumulators. Those of a `bias`
  // follow, as if it were a row of one value.
  size_t StateFloats(size_t dim, bool bias = false) const {
    const size_t by_rule[] = {0, dim, 1, 2 * dim, 2 * dim};
    return by_rule[static_cast<int>(rule)] + (bias ? StateFloats(1) : 0);
  }

  // How many of those, at the end, are sums of squares.
  size_t SquareFloats(size_t dim) const {
    return std::min(dim, StateFloats(dim));
  }

  void FillInitialState(size_t dim, float* state) const {
    float* squares =
        std::fill_n(state, StateFloats(dim) - SquareFloats(dim), 0.0f);
    std::fill_n(squares, SquareFloats(dim), initial_accumulator);
  }

  // The learning rate of the step with this number, from 1, with Adam's
  // correction for the bias of its state.
  float RateAt(int64_t step) const;
};

// A row whose gradient is Σ coefficients[t] · vectors[t] for t < term_count,
// plus `radial` times its own values over their norm.
struct RowUpdate {
  void* values = nullptr;
  float* state = nullptr;
  const float* const* vectors = nullptr;
  const float* coefficients = nullptr;
  uint32_t term_count = 0;
  // Gives the row random numbers of its own.
  uint32_t number = 0;
  float radial = 0;
  float bias = 0;  // The gradient of its bias, which is not for UpdateRows.
};

// One step of an optimizer, on gradients that are first multiplied by `scale`.
struct Descent {
  const Optimizer& optimizer;
  int64_t step;
  float scale;
  // Decides how 16-bit values are rounded.
  uint64_t noise = 0;
  // Stands in for a weight_decay of 0.
  float decay = 0;

  // The share of its values that a row loses first.
  float Decay() const {
    return optimizer.weight_decay > 0
               ? optimizer.learning_rate * optimizer.weight_decay
               : decay;
  }
};

// Sums each row's gradient and updates the row and its state, in one visit.
// Returns the largest magnitude of the new values before they were rounded, or
// NaN if one is that.
extern float (*UpdateRows)(const Descent& descent, ValueType type,
                           const RowUpdate* rows, size_t count, size_t dim);

// The sum of the squares of the rows' gradients times `scale`. Reads the values
// of only those with a radial part.
extern double (*SumSquaredGradients)(ValueType type, const RowUpdate* rows,
                                     size_t count, size_t dim, float scale);

}  // namespace carls::simd
