// The softmax loss over all rows: for evaluation, for training, and on shards.

#include <cmath>
#include <vector>

#include "kernels/base/memory.h"
#include "kernels/base/status.h"
#include "kernels/client/forward.h"
#include "kernels/loss/losses.h"
#include "kernels/loss/sweep.h"
#include "kernels/model/positives.h"
#include "kernels/model/similarity.h"
#include "kernels/ops/draw_arguments.h"
#include "kernels/ops/loss_arguments.h"
#include "kernels/ops/table_op.h"
#include "kernels/ops/tensors.h"
#include "kernels/shards/log_sums.h"

namespace carls {
namespace {

absl::Status SetVectorShape(InferenceContext* c) {
  c->set_output(0, c->Vector(c->UnknownDim()));
  return absl::OkStatus();
}

REGISTER_OP("CarlsSoftmaxLoss")
    .Input("table: resource")
    .Input("positive_keys: key_type")
    .Input("positive_splits: int64")
    .Input("inputs: float")
    .Input("temperature: float")
    .Output("loss: float")
    .Output("positive_counts: float")
    .Attr("key_type: {string, int64}")
    .Attr("reduction: {'mean', 'sum', 'none'}")
    .Attr("similarity: {'dot', 'cosine'}")
    .SetShapeFn([](InferenceContext* c) { return SetLossShapes(c, 3); });

class SoftmaxLossOp : public LongTableOp {
 public:
  explicit SoftmaxLossOp(tf::OpKernelConstruction* context)
      : LongTableOp(context) {
    OP_REQUIRES_VALUE(cosine_, context, CosineAttr(context));
    OP_REQUIRES_VALUE(reduction_, context, ReductionAttr(context));
  }

 private:
  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const auto input, ExamplesInput::Read(call, 1));
    CARLS_ASSIGN_OR_RETURN(const LossOutputs outputs,
                           AllocateLoss(call, input.shape(), reduction_));
    CARLS_ASSIGN_OR_RETURN(const Similarity similarity,
                           call.ReadSimilarity(4, cosine_));
    return FullSoftmaxLoss(call.table(), input.examples(similarity), reduction_,
                           outputs, call.threads());
  }

  bool cosine_;
  Reduction reduction_;
};
CARLS_REGISTER_KERNEL("CarlsSoftmaxLoss", SoftmaxLossOp);

// Its gradient op is CarlsSampledLossGradient.
REGISTER_OP("CarlsTrainedSoftmaxLoss")
    .Input("table: resource")
    .Input("anchor: float")
    .Input("positive_keys: key_type")
    .Input("positive_splits: int64")
    .Input("inputs: float")
    .Input("temperature: float")
    .Output("loss: float")
    .Output("positive_counts: float")
    .Output("memo: uint8")
    .Output("probe: float")
    .Attr("key_type: {string, int64}")
    .Attr("reduction: {'mean', 'sum', 'none'}")
    .Attr("similarity: {'dot', 'cosine'}")
    .Attr("train: bool")
    .Attr("table_id: string")
    .CARLS_TICKET_INPUT.SetShapeFn([](InferenceContext* c) {
      c->set_output(2, c->Vector(c->UnknownDim()));
      c->set_output(3, c->Scalar());
      return SetLossShapes(c, 4);
    });

class TrainedSoftmaxLossOp : public LongTableOp {
 public:
  explicit TrainedSoftmaxLossOp(tf::OpKernelConstruction* context)
      : LongTableOp(context) {
    OP_REQUIRES_VALUE(cosine_, context, CosineAttr(context));
    OP_REQUIRES_VALUE(reduction_, context, ReductionAttr(context));
    OP_REQUIRES_OK(context, context->GetAttr("train", &train_));
  }

 private:
  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const auto input, ExamplesInput::Read(call, 2));
    CARLS_ASSIGN_OR_RETURN(const Similarity similarity,
                           call.ReadSimilarity(5, cosine_));
    CARLS_ASSIGN_OR_RETURN(const LossOutputs outputs,
                           AllocateLoss(call, input.shape(), reduction_));
    CARLS_RETURN_IF_ERROR(call.OutputScalar(3, 0.0f));
    return TrainedSoftmaxLoss(call.table(),
                              {input.examples(similarity), reduction_, train_,
                               outputs, call.MemoOutput(2)},
                              call.threads());
  }

  bool cosine_;
  Reduction reduction_;
  bool train_;
};
CARLS_REGISTER_KERNEL("CarlsTrainedSoftmaxLoss", TrainedSoftmaxLossOp);

// For each example, log Σ exp(score) over a shard's rows but its positives.
REGISTER_OP("CarlsLogSums")
    .Input("table: resource")
    .Input("keys: key_type")
    .Input("starts: int64")
    .Input("inputs: float")
    .Input("temperature: float")
    .Output("log_sums: float")
    .Attr("key_type: {string, int64}")
    .Attr("similarity: {'dot', 'cosine'}")
    .SetShapeFn(SetVectorShape);

class LogSumsOp : public LongTableOp {
 public:
  explicit LogSumsOp(tf::OpKernelConstruction* context) : LongTableOp(context) {
    OP_REQUIRES_VALUE(cosine_, context, CosineAttr(context));
  }

 private:
  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const auto input, ExamplesInput::Read(call, 1));
    CARLS_ASSIGN_OR_RETURN(const Similarity similarity,
                           call.ReadSimilarity(4, cosine_));
    const Positives positives(input.positives.lists(),
                              call.options().padding_key);
    const ScaledRows inputs(input.inputs.values, call.options().dim, similarity,
                            call.threads());
    CARLS_ASSIGN_OR_RETURN(LocalStore * store, call.local());
    const auto sums = store->SumOverOthers({&positives, inputs.span(), cosine_},
                                           call.threads());
    std::vector<float> logs(positives.examples());
    for (size_t i = 0; i < sums.size(); ++i)
      logs[positives.unmasked[i]] = sums[i].shift + std::log(sums[i].sum);
    return call.OutputCopy<float>(0, logs);
  }

  bool cosine_;
};
CARLS_REGISTER_KERNEL("CarlsLogSums", LogSumsOp);

// As CarlsLogSums, on rows that a lookup has read, and so can train. `beside`
// is not read: the shard there makes the op run on its task.
#define CARLS_ROW_LOG_SUMS_ARGUMENTS                         \
  Input("inputs: float")                                     \
      .Input("rows: float")                                  \
      .Input("temperature: float")                           \
      .Input("row_keys: key_type")                           \
      .Input("keys: key_type")                               \
      .Input("starts: int64")                                \
      .Input("beside: resource")                             \
      .CARLS_OPTIONS_ATTRS.Attr("key_type: {string, int64}") \
      .Attr("similarity: {'dot', 'cosine'}")

class ScoringOp : public OptionsOp {
 public:
  explicit ScoringOp(tf::OpKernelConstruction* context) : OptionsOp(context) {
    OP_REQUIRES_VALUE(cosine_, context, CosineAttr(context));
  }

 private:
  virtual absl::Status RunOn(const Scoring& scoring,
                             const Tensors& call) const = 0;

  absl::Status Run(const Tensors& call) const final {
    const size_t dim = call.options().dim;
    CARLS_ASSIGN_OR_RETURN(const Similarity similarity,
                           call.ReadSimilarity(2, cosine_));
    CARLS_ASSIGN_OR_RETURN(const auto keys, call.ReadKeys(3, "row_keys"));
    CARLS_ASSIGN_OR_RETURN(const KeyListViews lists, ReadLists(call, 4));
    const Positives positives(lists.lists(), call.options().padding_key);
    CARLS_RETURN_IF_ERROR(
        call.CheckSize(0, "inputs", positives.examples() * dim));
    CARLS_RETURN_IF_ERROR(call.CheckSize(1, "rows", keys.size() * dim));
    CARLS_RETURN_IF_ERROR(CheckMemory(
        SweepBytes(keys.size(), dim) + 8.0 * keys.size() * dim, "This loss"));
    return RunOn({positives, Values<float>(call.input(0)), keys,
                  Values<float>(call.input(1)), dim, similarity},
                 call);
  }

  bool cosine_;
};

REGISTER_OP("CarlsRowLogSums")
    .CARLS_ROW_LOG_SUMS_ARGUMENTS.Output("log_sums: float")
    .SetShapeFn(SetVectorShape);

class RowLogSumsOp : public ScoringOp {
  using ScoringOp::ScoringOp;

  absl::Status RunOn(const Scoring& scoring,
                     const Tensors& call) const override {
    const int64_t examples = scoring.positives.examples();
    CARLS_ASSIGN_OR_RETURN(const auto sums, call.Output<float>(0, {examples}));
    LogSums(scoring, sums, call.threads());
    return absl::OkStatus();
  }
};
CARLS_REGISTER_KERNEL("CarlsRowLogSums", RowLogSumsOp);

REGISTER_OP("CarlsRowLogSumsGradient")
    .CARLS_ROW_LOG_SUMS_ARGUMENTS.Input("upstream: float")
    .Output("to_inputs: float")
    .Output("to_rows: float")
    .Output("to_temperature: float")
    .SetShapeFn(ShapedAsInputs<0, 1>);

class RowLogSumsGradientOp : public ScoringOp {
  using ScoringOp::ScoringOp;

  absl::Status RunOn(const Scoring& scoring,
                     const Tensors& call) const override {
    CARLS_RETURN_IF_ERROR(
        call.CheckSize(7, "upstream", scoring.positives.examples()));
    CARLS_ASSIGN_OR_RETURN(const auto to_inputs,
                           call.Output<float>(0, call.input(0).shape()));
    CARLS_ASSIGN_OR_RETURN(const auto to_rows,
                           call.Output<float>(1, call.input(1).shape()));
    return call.OutputScalar(
        2, LogSumGradients(scoring, Values<float>(call.input(7)), to_inputs,
                           to_rows, call.threads()));
  }
};
CARLS_REGISTER_KERNEL("CarlsRowLogSumsGradient", RowLogSumsGradientOp);

}  // namespace
}  // namespace carls
