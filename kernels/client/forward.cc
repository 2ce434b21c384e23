#include "kernels/client/forward.h"

#include <vector>

#include "kernels/base/memory.h"
#include "kernels/loss/exact_loss.h"
#include "kernels/loss/shared_loss.h"
#include "kernels/store/calls.h"

namespace carls {

void SampledLoss(Client& table, const LossCall& call,
                 const DrawRequest& request, const Objective& objective,
                 const Threads& threads) {
  const auto& [positives, inputs] = call.examples;
  CheckSlots(positives, request.num_samples);
  // A per-example slot is a draw, a coefficient, a reference and later a term.
  const auto [cosine, temperature, bias] = inputs.similarity;
  const double slot_bytes =
      request.sampler.shared ? 4 : 80 * (1 + cosine + (cosine && bias));
  CheckMemory(slot_bytes * positives.examples() * request.num_samples,
              "This loss");
  if (request.sampler.shared) {
    calls::DrawSample draw = {request, &positives, {false, true}};
    table.Run(draw, threads);
    return SharedLoss(draw.sample, table.NextOrigin(), call, request, objective,
                      threads);
  }
  const LaidOutLoss memo(call, Negatives::kPerExample, request.num_samples);
  table.Run(calls::PerExampleLoss{request, objective, call.examples.batch(),
                                  memo.parts},
            threads);
  memo.Finish(table.NextOrigin());
}

void SampledLogits(Client& table, const Examples& examples,
                   const DrawRequest& request, const LogitsOutputs& outputs,
                   const Threads& threads) {
  CheckSlots(examples.positives, request.num_samples);
  calls::DrawSample draw = {request, &examples.positives, {true, true}};
  table.Run(draw, threads);
  LogitsOfSample(draw.sample, table.NextOrigin(), examples, request, outputs,
                 threads);
}

void FullSoftmaxLoss(Client& table, const Examples& examples,
                     LossOutputs outputs, const Threads& threads) {
  std::vector<float> losses(examples.positives.unmasked.size());
  table.Run(calls::ExactLoss{examples.batch(), absl::MakeSpan(losses)},
            threads);
  Reduce(losses, examples.positives, outputs);
}

void TrainedSoftmaxLoss(Client& table, const LossCall& call, bool trains_rows,
                        const Threads& threads) {
  calls::CopyRows copy = {call.examples.positives.keys};
  if (!copy.keys.empty()) table.Run(copy, threads);
  LossOfAllRows(copy.all, table.NextOrigin(), call, trains_rows, threads);
}

}  // namespace carls
