// The forward passes of a table's losses, over any store.
#pragma once

#include "kernels/client/client.h"
#include "kernels/loss/logits.h"
#include "kernels/loss/losses.h"

namespace carls {

void SampledLoss(Client& table, const LossCall& call,
                 const DrawRequest& request, const Objective& objective,
                 const Threads& threads);
void SampledLogits(Client& table, const Examples& examples,
                   const DrawRequest& request, const LogitsOutputs& outputs,
                   const Threads& threads);
void FullSoftmaxLoss(Client& table, const Examples& examples,
                     LossOutputs outputs, const Threads& threads);

// The same loss, with a memo for its gradient.
void TrainedSoftmaxLoss(Client& table, const LossCall& call, bool trains_rows,
                        const Threads& threads);

}  // namespace carls
