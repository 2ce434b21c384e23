// The softmax loss over all rows: for evaluation, for training, and on shards.

#include <cmath>

#include "kernels/client/forward.h"
#include "kernels/loss/exact_loss.h"
#include "kernels/ops/loss_arguments.h"
#include "kernels/ops/table_op.h"
#include "kernels/shards/scores.h"

namespace carls {
namespace {

CARLS_OP(CarlsSoftmaxLoss, LongTableOp,
         Inputs(kTable, kExamples, "temperature: float"), Outputs(kLoss),
         Attrs(kKeyType, kReduction, kSimilarity),
         Shapes(LossOf("inputs"), LeadingOf("inputs"))) {
  const PositivesInput input = ReadPositives(call);
  FullSoftmaxLoss(call.client(), input.ReadExamples(call),
                  OutputLoss(call, input.shape), call.threads());
}

// Its gradient op is CarlsSampledLossGradient.
CARLS_OP(CarlsTrainedSoftmaxLoss, LongTableOp,
         Inputs(kTable, "anchor: float", kExamples, "temperature: float",
                kTicket),
         Outputs(kLoss, "memo: uint8", "probe: float"),
         Attrs(kKeyType, kReduction, kSimilarity, "train: bool",
               "table_id: string", kTicketCount),
         Shapes(LossOf("inputs"), LeadingOf("inputs"), kVector, kScalar)) {
  const PositivesInput input = ReadPositives(call);
  call.OutputScalars(3, 0.0f);
  TrainedSoftmaxLoss(call.client(),
                     {input.ReadExamples(call), OutputLoss(call, input.shape),
                      call.MemoOutput(2)},
                     call.Attr<bool>("train"), call.threads());
}

// For each example, log Σ exp(score) over a shard's rows but its positives.
CARLS_OP(CarlsLogSums, LongTableOp,
         Inputs(kTable, kListed, "inputs: float", "temperature: float"),
         Outputs("log_sums: float"), Attrs(kKeyType, kSimilarity),
         Shapes(kVector)) {
  const PositivesInput input(call, call.ReadRows("inputs"),
                             call.ListsOf("keys", "starts"));
  const auto sums = call.local().SumOverOthers(input.ReadExamples(call).batch(),
                                               call.threads());
  std::vector<float> logs(input.positives.examples());
  for (size_t i = 0; i < sums.size(); ++i)
    logs[input.positives.unmasked[i]] = sums[i].shift + std::log(sums[i].sum);
  call.OutputCopy<float>(0, logs);
}

// `beside` is not read: the shard there makes the op run on its task.
const Specs kScoring = {"inputs: float",      "rows: float",
                        "temperature: float", "row_keys: key_type",
                        "keys: key_type",     "starts: int64",
                        "beside: resource"};

// The result refers to `input` and `keys`.
Scoring ReadScoring(const Tensors& call, const PositivesInput& input,
                    const ViewedKeys& keys) {
  const size_t dim = call.options().width();
  CheckMemory(SweepBytes(keys.size(), dim) + 8.0 * keys.size() * dim,
              "This loss");
  return {input.ReadExamples(call), keys.span(),
          call.Values("rows", keys.size() * dim)};
}

// As CarlsLogSums, on rows that a lookup has read, and so can train.
CARLS_OP(CarlsRowLogSums, OptionsOp, Inputs(kScoring),
         Outputs("log_sums: float"), Attrs(kOptions, kKeyType, kSimilarity),
         Shapes(kVector)) {
  const PositivesInput input = ReadListed(call);
  LogSums(ReadScoring(call, input, call.ReadKeys("row_keys")),
          call.Output<float>(0, input.shape), call.threads());
}

CARLS_OP(CarlsRowLogSumsGradient, OptionsOp,
         Inputs(kScoring, "upstream: float"),
         Outputs("to_inputs: float", "to_rows: float", "to_temperature: float"),
         Attrs(kOptions, kKeyType, kSimilarity),
         Shapes(AsInput("inputs"), AsInput("rows"), kScalar)) {
  const PositivesInput input = ReadListed(call);
  call.OutputScalars<float>(
      2, LogSumGradients(
             ReadScoring(call, input, call.ReadKeys("row_keys")),
             call.Values("upstream", input.positives.examples()),
             {call.OutputLike(0, "inputs"), call.OutputLike(1, "rows")},
             call.threads()));
}

}  // namespace
}  // namespace carls
