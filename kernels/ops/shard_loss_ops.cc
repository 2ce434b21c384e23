// Ops that compute a sharded table's losses, from what its shards have sent.

#include <algorithm>

#include "kernels/base/memory.h"
#include "kernels/base/status.h"
#include "kernels/loss/example_loss.h"
#include "kernels/loss/losses.h"
#include "kernels/model/draw.h"
#include "kernels/model/keys.h"
#include "kernels/model/options.h"
#include "kernels/model/positives.h"
#include "kernels/model/similarity.h"
#include "kernels/ops/draw_arguments.h"
#include "kernels/ops/loss_arguments.h"
#include "kernels/ops/tensors.h"
#include "kernels/shards/fetched_loss.h"
#include "kernels/shards/pair_scores.h"
#include "kernels/shards/score_loss.h"
#include "tensorflow/core/framework/common_shape_fns.h"

namespace carls {
namespace {

// As CarlsSampledLoss for shared negatives. `listed_rows` are those of `keys`,
// and `negative_rows` those of what CarlsChoose makes of the same offers.
REGISTER_OP("CarlsFetchedLoss")
    .CARLS_DRAW_ARGUMENTS.Input("inputs: float")
    .Input("listed_rows: float")
    .Input("negative_rows: float")
    .Input("offset: float")
    .Input("temperature: float")
    .Input("offers: shards * uint8")
    .Output("loss: float")
    .Output("positive_counts: float")
    .Output("memo: uint8")
    .CARLS_OPTIONS_ATTRS.CARLS_LOSS_ATTRS.Attr("similarity: {'dot', 'cosine'}")
    .Attr("shards: int >= 1")
    .SetShapeFn([](InferenceContext* c) {
      c->set_output(2, c->Vector(c->UnknownDim()));
      return SetLossShapes(c, 3);
    });

class FetchedLossOp : public OptionsOp {
 public:
  explicit FetchedLossOp(tf::OpKernelConstruction* context)
      : OptionsOp(context) {
    OP_REQUIRES_VALUE(request_, context, DrawAttrs(context));
    OP_REQUIRES_VALUE(loss_, context, LossAttrs::Read(context));
    OP_REQUIRES_VALUE(cosine_, context, CosineAttr(context));
  }

 private:
  absl::Status Run(const Tensors& call) const override {
    const size_t dim = call.options().dim;
    CARLS_ASSIGN_OR_RETURN(const auto draw,
                           DrawInput::Read(call, 0, request_, loss_.hardest));
    const size_t examples = draw.positives.examples();
    CARLS_ASSIGN_OR_RETURN(const RowsInput inputs, call.ReadRows(3, "inputs"));
    CARLS_RETURN_IF_ERROR(call.CheckSize(3, "inputs", examples * dim));
    CARLS_ASSIGN_OR_RETURN(const Objective objective,
                           loss_.WithOffset(call, 6));
    CARLS_ASSIGN_OR_RETURN(const Similarity similarity,
                           call.ReadSimilarity(7, cosine_));
    CARLS_RETURN_IF_ERROR(
        CheckMemory(4.0 * examples * draw.request.num_samples, "This loss"));
    CARLS_ASSIGN_OR_RETURN(Sample sample, draw.ChooseFrom(call, 8));
    CARLS_ASSIGN_OR_RETURN(const LossOutputs outputs,
                           AllocateLoss(call, inputs.leading, loss_.reduction));
    return LossOfFetchedRows(
        std::move(sample), draw.positives, dim, Values<float>(call.input(4)),
        Values<float>(call.input(5)),
        {{draw.lists.lists(), inputs.values, similarity, loss_.hardest},
         draw.request,
         objective,
         loss_.reduction,
         outputs,
         call.MemoOutput(2)},
        call.threads());
  }

  DrawRequest request_;
  LossAttrs loss_;
  bool cosine_;
};
CARLS_REGISTER_KERNEL("CarlsFetchedLoss", FetchedLossOp);

REGISTER_OP("CarlsFetchedLossGradient")
    .Input("inputs: float")
    .Input("listed_rows: float")
    .Input("negative_rows: float")
    .Input("memo: uint8")
    .Input("upstream: float")
    .Output("to_inputs: float")
    .Output("to_listed_rows: float")
    .Output("to_negative_rows: float")
    .Output("to_offset: float")
    .Output("to_temperature: float")
    .CARLS_OPTIONS_ATTRS.SetShapeFn(ShapedAsInputs<0, 1, 2>);

class FetchedLossGradientOp : public OptionsOp {
  using OptionsOp::OptionsOp;

  absl::Status Run(const Tensors& call) const override {
    absl::Span<float> outputs[5];
    for (int i = 0; i < 5; ++i) {
      CARLS_ASSIGN_OR_RETURN(outputs[i],
                             call.Output<float>(i, i < 3 ? call.input(i).shape()
                                                         : tf::TensorShape()));
    }
    const auto [to_inputs, to_listed, to_negatives, to_offset, to_temperature] =
        outputs;
    return FetchedRowsGradient(
        call.options(),
        {call.ReadMemo(3), Values<float>(call.input(0)),
         Values<float>(call.input(4)), to_inputs, to_temperature[0], nullptr},
        to_offset[0], to_listed, to_negatives, call.threads());
  }
};
CARLS_REGISTER_KERNEL("CarlsFetchedLossGradient", FetchedLossGradientOp);

// See Pairs. `beside` is not read: a shard there makes the op run on its task.
#define CARLS_PAIR_ARGUMENTS                                     \
  Input("inputs: float")                                         \
      .Input("rows: float")                                      \
      .Input("temperature: float")                               \
      .Input("examples: int32")                                  \
      .Input("places: int32")                                    \
      .CARLS_OPTIONS_ATTRS.Attr("similarity: {'dot', 'cosine'}") \
      .Attr("shards: int >= 0")

class PairOp : public OptionsOp {
 public:
  explicit PairOp(tf::OpKernelConstruction* context) : OptionsOp(context) {
    OP_REQUIRES_VALUE(cosine_, context, CosineAttr(context));
  }

 private:
  virtual absl::Status RunOn(const Pairs& pairs, const Tensors& call) const = 0;

  absl::Status Run(const Tensors& call) const final {
    CARLS_ASSIGN_OR_RETURN(const RowsInput inputs, call.ReadRows(0, "inputs"));
    CARLS_ASSIGN_OR_RETURN(const RowsInput rows, call.ReadRows(1, "rows"));
    CARLS_ASSIGN_OR_RETURN(const Similarity similarity,
                           call.ReadSimilarity(2, cosine_));
    const Pairs pairs = {static_cast<size_t>(call.options().dim),
                         inputs.values,
                         rows.values,
                         Values<int32_t>(call.input(3)),
                         Values<int32_t>(call.input(4)),
                         similarity};
    CARLS_RETURN_IF_ERROR(pairs.Check());
    return RunOn(pairs, call);
  }

  bool cosine_;
};

REGISTER_OP("CarlsPairScores")
    .CARLS_PAIR_ARGUMENTS.Input("beside: shards * resource")
    .Output("scores: float")
    .SetShapeFn(ShapedAsInputs<3>);

class PairScoresOp : public PairOp {
  using PairOp::PairOp;

  absl::Status RunOn(const Pairs& pairs, const Tensors& call) const override {
    CARLS_ASSIGN_OR_RETURN(const auto scores,
                           call.Output<float>(0, call.input(3).shape()));
    ScorePairs(pairs, scores, call.threads());
    return absl::OkStatus();
  }
};
CARLS_REGISTER_KERNEL("CarlsPairScores", PairScoresOp);

REGISTER_OP("CarlsPairScoresGradient")
    .CARLS_PAIR_ARGUMENTS.Input("upstream: float")
    .Input("beside: shards * resource")
    .Output("to_inputs: float")
    .Output("to_rows: float")
    .Output("to_temperature: float")
    .SetShapeFn(ShapedAsInputs<0, 1>);

class PairScoresGradientOp : public PairOp {
  using PairOp::PairOp;

  absl::Status RunOn(const Pairs& pairs, const Tensors& call) const override {
    CARLS_RETURN_IF_ERROR(call.CheckSize(5, "upstream", pairs.places.size()));
    CARLS_ASSIGN_OR_RETURN(const auto to_inputs,
                           call.Output<float>(0, call.input(0).shape()));
    CARLS_ASSIGN_OR_RETURN(const auto to_rows,
                           call.Output<float>(1, call.input(1).shape()));
    return call.OutputScalar(
        2, PairGradients(pairs, Values<float>(call.input(5)), to_inputs,
                         to_rows, call.threads()));
  }
};
CARLS_REGISTER_KERNEL("CarlsPairScoresGradient", PairScoresGradientOp);

// See LossOfScores. The negatives are `[examples, width]`. `examples` is
// CarlsListPositives's, and serves the gradient function alone.
REGISTER_OP("CarlsScoreLoss")
    .Input("positive_scores: float")
    .Input("negative_scores: float")
    .Input("offset: float")
    .Input("positive_log_counts: float")
    .Input("negative_log_counts: float")
    .Input("keys: key_type")
    .Input("starts: int64")
    .Input("examples: int32")
    .Input("num_samples: int64")
    .Input("table_size: int64")
    .Output("loss: float")
    .Output("positive_counts: float")
    .Output("positive_slopes: float")
    .Output("negative_slopes: float")
    .Output("offset_slopes: float")
    .CARLS_OPTIONS_ATTRS.CARLS_LOSS_ATTRS.Attr("key_type: {string, int64}")
    .Attr("with_replacement: bool = false")
    .SetShapeFn([](InferenceContext* c) {
      CARLS_RETURN_IF_ERROR(SetLossShapes(c, 1));
      c->set_output(2, c->input(0));
      c->set_output(3, c->input(1));
      c->set_output(4, c->output(1));
      return absl::OkStatus();
    });

class ScoreLossOp : public OptionsOp {
 public:
  explicit ScoreLossOp(tf::OpKernelConstruction* context) : OptionsOp(context) {
    OP_REQUIRES_VALUE(loss_, context, LossAttrs::Read(context));
    bool with_replacement;
    OP_REQUIRES_OK(context,
                   context->GetAttr("with_replacement", &with_replacement));
    redraws_ = with_replacement ? Redraws::kPerExample : Redraws::kNone;
  }

 private:
  absl::Status Run(const Tensors& call) const override {
    CARLS_ASSIGN_OR_RETURN(const KeyListViews lists, ReadLists(call, 5));
    const Positives positives(lists.lists(), call.options().padding_key,
                              loss_.hardest);
    const int64_t examples = positives.examples();
    const tf::TensorShape& shape = call.input(1).shape();
    if (shape.dims() != 2 || shape.dim_size(0) != examples)
      return Invalid("negative_scores has shape ", shape.DebugString(),
                     ", but must have ", examples, " rows.");
    CARLS_RETURN_IF_ERROR(
        call.CheckSize(0, "positive_scores", positives.keys.size()));
    CARLS_RETURN_IF_ERROR(
        call.CheckSize(3, "positive_log_counts", positives.keys.size()));
    CARLS_RETURN_IF_ERROR(
        call.CheckSize(4, "negative_log_counts", shape.num_elements()));
    CARLS_ASSIGN_OR_RETURN(const Objective objective,
                           loss_.WithOffset(call, 2));
    CARLS_ASSIGN_OR_RETURN(const int64_t slots,
                           call.ReadCount(8, "num_samples"));
    CARLS_ASSIGN_OR_RETURN(const int64_t rows,
                           call.ReadScalar<int64_t>(9, "table_size"));

    CARLS_ASSIGN_OR_RETURN(const LossOutputs outputs,
                           AllocateLoss(call, {examples}, loss_.reduction));
    absl::Span<float> scores[2];
    for (int i : {0, 1}) {
      CARLS_ASSIGN_OR_RETURN(scores[i],
                             call.Output<float>(2 + i, call.input(i).shape()));
      std::copy_n(Values<float>(call.input(i)).begin(), scores[i].size(),
                  scores[i].begin());
    }
    CARLS_ASSIGN_OR_RETURN(const auto offsets,
                           call.Output<float>(4, {examples}));
    LossOfScores({scores[0], Values<float>(call.input(3)), scores[1],
                  Values<float>(call.input(4)), offsets},
                 positives, ExampleLoss(objective, redraws_, slots, rows),
                 loss_.reduction, outputs);
    return absl::OkStatus();
  }

  LossAttrs loss_;
  Redraws redraws_;
};
CARLS_REGISTER_KERNEL("CarlsScoreLoss", ScoreLossOp);

}  // namespace
}  // namespace carls
