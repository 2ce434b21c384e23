// The loss over negatives that a batch shares: three matrix products and one
// exponential. A row drawn several times takes one column.
#pragma once

#include "kernels/base/threads.h"
#include "kernels/loss/example_loss.h"
#include "kernels/model/batch.h"
#include "kernels/model/draw.h"

namespace carls {

// The stride that LossParts needs for this many distinct negatives.
size_t SharedStride(size_t negatives);

void SharedLoss(const Sample& sample, const ExampleLoss& loss, Batch batch,
                size_t dim, const LossParts& parts, const Threads& threads);

// gradients = coefficientsᵀ · inputs, a row for each of `negatives` columns.
void SharedNegativeGradients(const float* coefficients, size_t negatives,
                             const float* inputs, size_t examples, size_t dim,
                             float* gradients, const Threads& threads);

}  // namespace carls
