#pragma once

#include "kernels/loss/example_loss.h"
#include "kernels/model/batch.h"
#include "kernels/rows/rows.h"
#include "kernels/sampling/sampler.h"

namespace carls {

// The loss over each example's own negatives. Reads them where they are stored,
// and takes the inputs' gradient while they are still in cache.
// `positive_values` has a row for each of the batch's positives.
void PerExampleLoss(const Rows& rows, const Draw& draw,
                    const float* positive_values, const ExampleLoss& loss,
                    Batch batch, const LossParts& parts,
                    const Threads& threads);

}  // namespace carls
