// The softmax over all rows, of a table or of a matrix, and its gradients.
#pragma once

#include "kernels/loss/losses.h"
#include "kernels/model/draw.h"
#include "kernels/rows/instant.h"
#include "kernels/simd/activations.h"

namespace carls {

// For each unmasked example, Σ exp(score) over all rows but its positives.
// Works tile by tile, so it never holds B × N scores. `positive_rows` has an
// entry for each of the batch's positives, stored or not.
std::vector<simd::ExpSum> SumOverOthers(const Instant& rows, Batch batch,
                                        absl::Span<const RowId> positive_rows,
                                        const Threads& threads);

// The softmax loss of each unmasked example, from those sums.
void ExactLoss(Batch batch, size_t dim, absl::Span<const float> positive_values,
               absl::Span<const simd::ExpSum> others, absl::Span<float> losses);

// Leaves a LossMemo. `all` was read for the keys of the call's positives.
void LossOfAllRows(const AllRows& all, Origin origin, const LossCall& call,
                   bool trains_rows, const Threads& threads);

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
