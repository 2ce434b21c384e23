#include "kernels/client/forward.h"

#include <vector>

#include "kernels/base/memory.h"
#include "kernels/store/calls.h"

namespace carls {

absl::Status SampledLoss(Client& table, const LossCall& call,
                         const Threads& threads) {
  const size_t dim = table.options().width();
  const DrawRequest& request = call.request;
  const Positives positives(call.examples.positives,
                            table.options().padding_key, call.examples.hardest);
  CARLS_RETURN_IF_ERROR(CheckSlots(positives, request.num_samples));
  // A per-example slot is a draw, a coefficient, a reference and later a term.
  const double slot_bytes = request.sampler.shared            ? 4
                            : call.examples.similarity.cosine ? 160
                                                              : 80;
  CARLS_RETURN_IF_ERROR(CheckMemory(
      slot_bytes * positives.examples() * request.num_samples, "This loss"));
  if (request.sampler.shared) {
    calls::DrawSample draw = {request, &positives, {false, true}};
    CARLS_RETURN_IF_ERROR(table.Run(draw, threads));
    return LossOfSample(draw.sample, positives, dim, table.NextOrigin(), call,
                        threads);
  }
  std::vector<float> losses(positives.unmasked.size());
  LossHeader* header;
  CARLS_ASSIGN_OR_RETURN(const LossParts parts,
                         LayOutLoss(call, positives, dim, request.num_samples,
                                    absl::MakeSpan(losses), &header));
  CARLS_RETURN_IF_ERROR(table.Run(
      calls::PerExampleLoss{
          request, call.objective,
          ScaledBatch(call.examples, positives, dim, threads).batch(), parts},
      threads));
  header->origin = table.NextOrigin();
  Reduce(losses, positives, call.reduction, call.outputs);
  return absl::OkStatus();
}

absl::Status SampledLogits(Client& table, const LogitsCall& call,
                           const Threads& threads) {
  const Positives positives(call.examples.positives,
                            table.options().padding_key);
  CARLS_RETURN_IF_ERROR(CheckSlots(positives, call.request.num_samples));
  calls::DrawSample draw = {call.request, &positives, {true, true}};
  CARLS_RETURN_IF_ERROR(table.Run(draw, threads));
  return LogitsOfSample(draw.sample, positives, table.options(),
                        table.NextOrigin(), call, threads);
}

absl::Status FullSoftmaxLoss(Client& table, Examples examples,
                             Reduction reduction, LossOutputs outputs,
                             const Threads& threads) {
  const Positives positives(examples.positives, table.options().padding_key);
  std::vector<float> losses(positives.unmasked.size());
  CARLS_RETURN_IF_ERROR(table.Run(
      calls::ExactLoss{
          ScaledBatch(examples, positives, table.options().width(), threads)
              .batch(),
          absl::MakeSpan(losses)},
      threads));
  Reduce(losses, positives, reduction, outputs);
  return absl::OkStatus();
}

absl::Status TrainedSoftmaxLoss(Client& table, const ExactCall& call,
                                const Threads& threads) {
  const Positives positives(call.examples.positives,
                            table.options().padding_key);
  calls::CopyRows copy = {positives.keys};
  if (!positives.unmasked.empty())
    CARLS_RETURN_IF_ERROR(table.Run(copy, threads));
  return LossOfAllRows(copy.all, positives, table.options().width(),
                       table.NextOrigin(), call, threads);
}

}  // namespace carls
