// The optimizers' update rules.
#ifndef CARLS_KERNELS_SIMD_OPTIMIZERS_H_
#define CARLS_KERNELS_SIMD_OPTIMIZERS_H_

#include <cstddef>
#include <cstdint>
#include <optional>

namespace carls::simd {

struct Optimizer {
  // Saved tables hold these numbers.
  enum class Rule {
    kSgd = 0,
    kAdagrad = 1,
    kRowwiseAdagrad = 2,
    kAdam = 3,
    kLast = kAdam
  };

  Rule rule = Rule::kSgd;
  float learning_rate = 0;
  // What all state starts at.
  float initial_accumulator = 0;
  float epsilon = 0;
  float beta_1 = 0;
  float beta_2 = 0;
  float weight_decay = 0;
  // Not for UpdateRows, which sees only a part of a step.
  std::optional<float> clip_norm = std::nullopt;

  // The floats of state that go with a row of `dim` values. Adam's are m, then
  // v.
  size_t StateFloats(size_t dim) const {
    const size_t by_rule[] = {0, dim, 1, 2 * dim};
    return by_rule[static_cast<int>(rule)];
  }

  // How many of those, at the end, are sums of squares.
  size_t SquareFloats(size_t dim) const {
    return rule == Rule::kAdam ? dim : StateFloats(dim);
  }

  // The learning rate of the step with this number, from 1, with Adam's
  // correction for the bias of its state.
  float RateAt(int64_t step) const;
};

// A row whose gradient is Σ coefficients[t] · vectors[t] for t < term_count,
// plus `radial` times its own values over their norm.
struct RowUpdate {
  float* values = nullptr;
  float* state = nullptr;
  const float* const* vectors = nullptr;
  const float* coefficients = nullptr;
  size_t term_count = 0;
  float radial = 0;
};

// One step of an optimizer, on gradients that are first multiplied by `scale`.
struct Descent {
  const Optimizer& optimizer;
  int64_t step;
  float scale;
};

// Sums each row's gradient and updates the row and its state, in one visit.
void UpdateRows(const Descent& descent, const RowUpdate* rows, size_t count,
                size_t dim);

// The sum of the squares of the rows' gradients times `scale`. Reads the values
// of only those with a radial part.
double SumSquaredGradients(const RowUpdate* rows, size_t count, size_t dim,
                           float scale);

}  // namespace carls::simd

#endif  // CARLS_KERNELS_SIMD_OPTIMIZERS_H_
