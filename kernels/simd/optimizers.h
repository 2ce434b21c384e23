// The optimizers' update rules.
#ifndef CARLS_KERNELS_SIMD_OPTIMIZERS_H_
#define CARLS_KERNELS_SIMD_OPTIMIZERS_H_

#include <cstddef>

namespace carls::simd {

struct Optimizer {
  // Saved tables hold these numbers.
  enum class Rule { kSgd = 0, kAdagrad = 1 };

  Rule rule = Rule::kSgd;
  float learning_rate = 0;
  float initial_accumulator = 0;
  float epsilon = 0;

  // The floats of state that go with a row of `dim` values.
  size_t SlotFloats(size_t dim) const { return rule == Rule::kSgd ? 0 : dim; }
};

// A row whose gradient is Σ coefficients[t] · vectors[t] for t < term_count.
struct RowUpdate {
  float* values;
  float* slots;
  const float* const* vectors;
  const float* coefficients;
  size_t term_count;
};

// Sums each row's gradient and updates the row and its slots, in one visit.
void UpdateRows(const Optimizer& optimizer, const RowUpdate* rows, size_t count,
                size_t dim);

}  // namespace carls::simd

#endif  // CARLS_KERNELS_SIMD_OPTIMIZERS_H_
