// One example's softmax loss. docs/training.md gives its formula and reasons.
#pragma once

#include "absl/types/span.h"
#include "kernels/simd/activations.h"

namespace carls {

// How a draw bears on one positive. The defaults are the exact loss's.
struct PositiveCorrection {
  // Added to the positive's score in its own term.
  double own = 0;
  // The variance that its weight in the sum would have as a negative.
  double variance = 0;
};

struct SoftmaxResult {
  float loss;
  // Turns a negative's exp(logit - shift) into the loss's derivative.
  float negative_factor;
};

// The mean over the positives of each one's cross entropy against the negatives
// and the other positives. Replaces their scores by the derivatives.
SoftmaxResult SoftmaxLoss(absl::Span<float> positives,
                          absl::Span<const PositiveCorrection> corrections,
                          simd::ExpSum negatives);

}  // namespace carls
