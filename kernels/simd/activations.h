// The exponentials of the losses. A logit of -infinity adds nothing anywhere.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>

namespace carls::simd {

// Stands for exp(shift) · sum, which need not fit a float.
struct ExpSum {
  void Add(ExpSum other) {
    const double most = std::max(shift, other.shift);
    sum =
        sum * std::exp(shift - most) + other.sum * std::exp(other.shift - most);
    shift = most;
  }

  float shift = std::numeric_limits<float>::lowest();
  double sum = 0;
};

// With logit = scores + biases and shift the largest logit, replaces each score
// by exp(logit - shift).
extern ExpSum (*Exponentiate)(float* scores, const float* biases, size_t count);

struct SigmoidSums {
  double softplus = 0;
  double sigmoid = 0;
};

// With logit = scores + biases, replaces each score by weight · sigmoid(logit).
// Returns the sums of that and of weight · log(1 + exp(logit)).
extern SigmoidSums (*Sigmoids)(float* scores, const float* biases,
                               const float* weights, size_t count);

// Adds the exponentials of each column of the row-major `logits` to the running
// exp(shifts) · sums. Start with the lowest float and zero. Each logit is
// replaced by exp(logit - shift), for the new shift.
extern void (*ExponentiateColumns)(float* logits, size_t rows, size_t columns,
                                   float* shifts, double* sums);

// Takes such values from their `shifts` to `final_shifts`, which are no lower,
// and multiplies each column by its factor.
extern void (*RescaleColumns)(float* values, size_t rows, size_t columns,
                              const float* shifts, const float* final_shifts,
                              const float* factors);

}  // namespace carls::simd
