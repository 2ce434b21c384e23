// The softmax over all rows of a matrix, and its gradients.
#pragma once

#include "kernels/loss/losses.h"
#include "kernels/simd/activations.h"

namespace carls {

// Scores are dot products of the examples' inputs with `rows`.
struct Sweep {
  const Examples& examples;
  // Each positive's place among `rows`, or kNoRow. Its example leaves it out.
  absl::Span<const RowId> places;
  absl::Span<const float> rows;
  // Filled unless they are empty. The first has the unmasked examples alone.
  absl::Span<float> to_inputs;
  absl::Span<float> to_rows;
};

// Gets Σ exp(score) over the rows that the i-th unmasked example does not leave
// out. Returns what turns exp(score - shift) into the derivative by that score.
using SoftmaxFactor = absl::FunctionRef<float(size_t i, simd::ExpSum sum)>;

// About the memory that a sweep takes for itself.
double SweepBytes(size_t rows, size_t dim);

// Holds the scores of a few dozen examples at a time. That takes about as much
// memory as the rows do, and saves computing them twice.
void Run(const Sweep& sweep, SoftmaxFactor factor, const Threads& threads);

}  // namespace carls
