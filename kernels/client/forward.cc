#include "kernels/client/forward.h"

#include <vector>

#include "kernels/base/memory.h"
#include "kernels/store/calls.h"

namespace carls {

void SampledLoss(Client& table, const LossCall& call, const Threads& threads) {
  const size_t dim = table.options().width();
  const DrawRequest& request = call.request;
  const Positives positives(call.examples.positives,
                            table.options().padding_key, call.examples.hardest);
  CheckSlots(positives, request.num_samples);
  // A per-example slot is a draw, a coefficient, a reference and later a term.
  const auto [cosine, temperature, bias] = call.examples.similarity;
  const double slot_bytes =
      request.sampler.shared ? 4 : 80 * (1 + cosine + (cosine && bias));
  CheckMemory(slot_bytes * positives.examples() * request.num_samples,
              "This loss");
  if (request.sampler.shared) {
    calls::DrawSample draw = {request, &positives, {false, true}};
    table.Run(draw, threads);
    return LossOfSample(draw.sample, positives, dim, table.NextOrigin(), call,
                        threads);
  }
  std::vector<float> losses(positives.unmasked.size());
  LossHeader* header;
  const LossParts parts = LayOutLoss(call, positives, dim, request.num_samples,
                                     absl::MakeSpan(losses), &header);
  table.Run(
      calls::PerExampleLoss{
          request, call.objective,
          ScaledBatch(call.examples, positives, dim, threads).batch(), parts},
      threads);
  header->origin = table.NextOrigin();
  Reduce(losses, positives, call.reduction, call.outputs);
}

void SampledLogits(Client& table, const LogitsCall& call,
                   const Threads& threads) {
  const Positives positives(call.examples.positives,
                            table.options().padding_key);
  CheckSlots(positives, call.request.num_samples);
  calls::DrawSample draw = {call.request, &positives, {true, true}};
  table.Run(draw, threads);
  LogitsOfSample(draw.sample, positives, table.options(), table.NextOrigin(),
                 call, threads);
}

void FullSoftmaxLoss(Client& table, Examples examples, Reduction reduction,
                     LossOutputs outputs, const Threads& threads) {
  const Positives positives(examples.positives, table.options().padding_key);
  std::vector<float> losses(positives.unmasked.size());
  table.Run(calls::ExactLoss{ScaledBatch(examples, positives,
                                         table.options().width(), threads)
                                 .batch(),
                             absl::MakeSpan(losses)},
            threads);
  Reduce(losses, positives, reduction, outputs);
}

void TrainedSoftmaxLoss(Client& table, const ExactCall& call,
                        const Threads& threads) {
  const Positives positives(call.examples.positives,
                            table.options().padding_key);
  calls::CopyRows copy = {positives.keys};
  if (!positives.unmasked.empty()) table.Run(copy, threads);
  LossOfAllRows(copy.all, positives, table.options().width(),
                table.NextOrigin(), call, threads);
}

}  // namespace carls
