// The exponentials of the losses. A logit of -infinity adds nothing anywhere.
#ifndef CARLS_KERNELS_SIMD_ACTIVATIONS_H_
#define CARLS_KERNELS_SIMD_ACTIVATIONS_H_

#include <cstddef>

namespace carls::simd {

// Stands for exp(shift) · sum, which need not fit a float.
struct ExpSum {
  float shift;
  double sum;
};

// With logit = scores + biases and shift the largest logit, replaces each score
// by exp(logit - shift).
ExpSum Exponentiate(float* scores, const float* biases, size_t count);

struct SigmoidSums {
  double softplus = 0;
  double sigmoid = 0;
};

// With logit = scores + biases, replaces each score by weight · sigmoid(logit).
// Returns the sums of that and of weight · log(1 + exp(logit)).
SigmoidSums Sigmoids(float* scores, const float* biases, const float* weights,
                     size_t count);

// Adds the exponentials of each column of the row-major `logits` to the running
// exp(shifts) · sums. Start with the lowest float and zero.
void AddColumnExponentials(const float* logits, size_t rows, size_t columns,
                           float* shifts, double* sums);

}  // namespace carls::simd

#endif  // CARLS_KERNELS_SIMD_ACTIVATIONS_H_
