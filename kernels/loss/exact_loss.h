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

}  // namespace carls
