// The forward passes of a table's losses, over any store.
#pragma once

#include "kernels/client/client.h"
#include "kernels/loss/exact_loss.h"
#include "kernels/loss/logits.h"
#include "kernels/loss/losses.h"

namespace carls {

void SampledLoss(Client& table, const LossCall& call, const Threads& threads);
void SampledLogits(Client& table, const LogitsCall& call,
                   const Threads& threads);
void FullSoftmaxLoss(Client& table, Examples examples, Reduction reduction,
                     LossOutputs outputs, const Threads& threads);

// The same loss, with a memo for its gradient.
void TrainedSoftmaxLoss(Client& table, const ExactCall& call,
                        const Threads& threads);

}  // namespace carls
