// The loss over negatives that a batch shares: three matrix products and one
// exponential. A row drawn several times takes one column.
#pragma once

#include "kernels/loss/losses.h"
#include "kernels/model/draw.h"

namespace carls {

// `sample` was drawn for the call's positives, and has its values.
void SharedLoss(const Sample& sample, Origin origin, const LossCall& call,
                const DrawRequest& request, const Objective& objective,
                const Threads& threads);

// gradients = coefficientsᵀ · inputs, a row for each of the header's columns.
void SharedNegativeGradients(const LossHeader& header,
                             const float* coefficients, const float* inputs,
                             size_t examples, size_t dim, float* gradients,
                             const Threads& threads);

}  // namespace carls
