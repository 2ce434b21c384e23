// The softmax loss over all rows: for evaluation, for training, and on shards.

#include <cmath>

#include "kernels/client/forward.h"
#include "kernels/loss/sweep.h"
#include "kernels/ops/loss_arguments.h"
#include "kernels/ops/table_op.h"
#include "kernels/shards/log_sums.h"

namespace carls {
namespace {

CARLS_TABLE_OP("CarlsSoftmaxLoss")
    .CARLS_EXAMPLES_INPUTS.Input("temperature: float")
    .Output("loss: float")
    .Output("positive_counts: float")
    .Attr("reduction: {'mean', 'sum', 'none'}")
    .Attr("similarity: {'dot', 'cosine'}")
    .SetShapeFn(Shapes(LossOf(3), LeadingOf(3)));

CARLS_KERNEL(CarlsSoftmaxLoss, LongTableOp) {
  const Reduction reduction = ReductionAttr(def());
  const ExamplesInput input(call, 1);
  Raise(FullSoftmaxLoss(
      call.client(), input.examples(call.ReadSimilarity(4, CosineAttr(def()))),
      reduction, OutputLoss(call, input.shape, reduction), call.threads()));
}

// Its gradient op is CarlsSampledLossGradient.
CARLS_TABLE_OP("CarlsTrainedSoftmaxLoss")
    .Input("anchor: float")
    .CARLS_EXAMPLES_INPUTS.Input("temperature: float")
    .Output("loss: float")
    .Output("positive_counts: float")
    .Output("memo: uint8")
    .Output("probe: float")
    .Attr("reduction: {'mean', 'sum', 'none'}")
    .Attr("similarity: {'dot', 'cosine'}")
    .Attr("train: bool")
    .Attr("table_id: string")
    .CARLS_TICKET_INPUT.SetShapeFn(Shapes(LossOf(4), LeadingOf(4), kVector,
                                          kScalar));

CARLS_KERNEL(CarlsTrainedSoftmaxLoss, LongTableOp) {
  const Reduction reduction = ReductionAttr(def());
  const ExamplesInput input(call, 2);
  call.OutputScalars(3, 0.0f);
  Raise(TrainedSoftmaxLoss(
      call.client(),
      {input.examples(call.ReadSimilarity(5, CosineAttr(def()))), reduction,
       Attr<bool>(def(), "train"), OutputLoss(call, input.shape, reduction),
       call.MemoOutput(2)},
      call.threads()));
}

// For each example, log Σ exp(score) over a shard's rows but its positives.
CARLS_KEYS_OP("CarlsLogSums")
    .Input("starts: int64")
    .Input("inputs: float")
    .Input("temperature: float")
    .Output("log_sums: float")
    .Attr("similarity: {'dot', 'cosine'}")
    .SetShapeFn(Shapes(kVector));

CARLS_KERNEL(CarlsLogSums, LongTableOp) {
  const bool cosine = CosineAttr(def());
  const ExamplesInput input(call, 1);
  const Positives positives(input.positives.lists(),
                            call.options().padding_key);
  const ScaledRows inputs(input.inputs, call.options().dim,
                          call.ReadSimilarity(4, cosine), call.threads());
  const auto sums = call.local().SumOverOthers(
      {&positives, inputs.span(), cosine}, call.threads());
  std::vector<float> logs(positives.examples());
  for (size_t i = 0; i < sums.size(); ++i)
    logs[positives.unmasked[i]] = sums[i].shift + std::log(sums[i].sum);
  call.OutputCopy<float>(0, logs);
}

// As CarlsLogSums, on rows that a lookup has read, and so can train. `beside`
// is not read: the shard there makes the op run on its task.
#define CARLS_ROW_LOG_SUMS_OP(name)                          \
  REGISTER_OP(name)                                          \
      .Input("inputs: float")                                \
      .Input("rows: float")                                  \
      .Input("temperature: float")                           \
      .Input("row_keys: key_type")                           \
      .Input("keys: key_type")                               \
      .Input("starts: int64")                                \
      .Input("beside: resource")                             \
      .CARLS_OPTIONS_ATTRS.Attr("key_type: {string, int64}") \
      .Attr("similarity: {'dot', 'cosine'}")

CARLS_ROW_LOG_SUMS_OP("CarlsRowLogSums")
    .Output("log_sums: float")
    .SetShapeFn(Shapes(kVector));
CARLS_ROW_LOG_SUMS_OP("CarlsRowLogSumsGradient")
    .Input("upstream: float")
    .Output("to_inputs: float")
    .Output("to_rows: float")
    .Output("to_temperature: float")
    .SetShapeFn(Shapes(AsInput(0), AsInput(1), kScalar));

CARLS_KERNEL(CarlsRowLogSums, OptionsOp) {
  const size_t dim = call.options().dim;
  const auto keys = call.ReadKeys(3, "row_keys");
  const ListedPositives lists(call, 4);
  const int64_t examples = lists.positives.examples();
  const Scoring scoring = {lists.positives,
                           call.Values(0, "inputs", examples * dim),
                           keys.span(),
                           call.Values(1, "rows", keys.size() * dim),
                           dim,
                           call.ReadSimilarity(2, CosineAttr(def()))};
  Raise(CheckMemory(SweepBytes(keys.size(), dim) + 8.0 * keys.size() * dim,
                    "This loss"));
  if (type_string() == "CarlsRowLogSums")
    return LogSums(scoring, call.Output<float>(0, {examples}), call.threads());
  call.OutputScalars<float>(
      2, LogSumGradients(scoring, call.Values(7, "upstream", examples),
                         call.OutputLike(0, 0), call.OutputLike(1, 1),
                         call.threads()));
}
CARLS_REGISTER_KERNEL(CarlsRowLogSumsGradient, CarlsRowLogSumsKernel);

}  // namespace
}  // namespace carls
