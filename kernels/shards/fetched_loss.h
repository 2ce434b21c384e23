// The loss over shared negatives, on rows that were fetched from the shards.
// `listed_rows` has a row for each key of the examples' lists.
#pragma once

#include "kernels/loss/loss_gradient.h"
#include "kernels/loss/losses.h"
#include "kernels/model/draw.h"
#include "kernels/model/positives.h"

namespace carls {

void LossOfFetchedRows(Sample sample, const Positives& positives, size_t dim,
                       absl::Span<const float> listed_rows,
                       absl::Span<const float> negative_rows,
                       const LossCall& call, const Threads& threads);

}  // namespace carls
