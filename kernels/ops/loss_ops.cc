// The losses and their gradients. The forward ops' `anchor`, `probe` and
// `table_id` and the gradient ops' `order` are explained in row_ops.cc.

#include "absl/strings/str_cat.h"
#include "kernels/base/memory.h"
#include "kernels/base/status.h"
#include "kernels/client/forward.h"
#include "kernels/loss/logits.h"
#include "kernels/loss/loss_gradient.h"
#include "kernels/loss/losses.h"
#include "kernels/model/draw.h"
#include "kernels/model/gradient.h"
#include "kernels/model/options.h"
#include "kernels/model/positives.h"
#include "kernels/model/similarity.h"
#include "kernels/ops/loss_arguments.h"
#include "kernels/ops/table_op.h"
#include "kernels/ops/tensors.h"
#include "kernels/store/calls.h"

namespace carls {
namespace {

// The first output is shaped as the inputs, and the others are scalars.
absl::Status SetGradientShapes(InferenceContext* c) {
  c->set_output(0, c->input(3));
  for (int i = 1; i < c->num_outputs(); ++i) c->set_output(i, c->Scalar());
  return absl::OkStatus();
}

REGISTER_OP("CarlsSampledLoss")
    .Input("table: resource")
    .Input("anchor: float")
    .Input("positive_keys: key_type")
    .Input("positive_splits: int64")
    .Input("inputs: float")
    .Input("num_samples: int64")
    .Input("offset: float")
    .Input("temperature: float")
    .Output("loss: float")
    .Output("positive_counts: float")
    .Output("memo: uint8")
    .Output("probe: float")
    .Attr("key_type: {string, int64}")
    .Attr("sampler: string")
    .Attr("similarity: {'dot', 'cosine'}")
    .CARLS_LOSS_ATTRS.Attr("train: bool")
    .Attr("table_id: string")
    .Attr("inference: bool = false")
    .CARLS_TICKET_INPUT.SetShapeFn([](InferenceContext* c) {
      c->set_output(2, c->Vector(c->UnknownDim()));
      c->set_output(3, c->Scalar());
      return SetLossShapes(c, 4);
    });

class SampledLossOp : public TableOp {
 public:
  explicit SampledLossOp(tf::OpKernelConstruction* context) : TableOp(context) {
    OP_REQUIRES_VALUE(sampler_, context, SamplerAttr(context));
    OP_REQUIRES_VALUE(cosine_, context, CosineAttr(context));
    OP_REQUIRES_VALUE(loss_, context, LossAttrs::Read(context));
    OP_REQUIRES_OK(context, context->GetAttr("inference", &inference_));
  }

 private:
  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const auto input, ExamplesInput::Read(call, 2));
    CARLS_ASSIGN_OR_RETURN(const size_t num_samples,
                           call.ReadCount(5, "num_samples"));
    CARLS_ASSIGN_OR_RETURN(const Similarity similarity,
                           call.ReadSimilarity(7, cosine_));
    CARLS_ASSIGN_OR_RETURN(const Objective objective,
                           loss_.WithOffset(call, 6));
    CARLS_ASSIGN_OR_RETURN(const LossOutputs outputs,
                           AllocateLoss(call, input.shape(), loss_.reduction));

    CARLS_RETURN_IF_ERROR(call.OutputScalar(3, 0.0f));
    return SampledLoss(call.table(),
                       {input.examples(similarity, loss_.hardest),
                        {sampler_, num_samples, false, inference_},
                        objective,
                        loss_.reduction,
                        outputs,
                        call.MemoOutput(2)},
                       call.threads());
  }

  Sampler sampler_;
  bool cosine_;
  LossAttrs loss_;
  bool inference_;
};
CARLS_REGISTER_KERNEL("CarlsSampledLoss", SampledLossOp);

// A backward pass that gives the inputs their gradient and, with `train`,
// queues that of the rows.
class GradientOp : public TableOp {
 public:
  explicit GradientOp(tf::OpKernelConstruction* context) : TableOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("train", &train_));
  }

 private:
  virtual absl::Status Differentiate(const Call& call,
                                     const Backward& pass) const = 0;

  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const auto input_gradients,
                           call.Output<float>(0, call.input(3).shape()));
    CARLS_ASSIGN_OR_RETURN(const auto to_temperature,
                           call.Output<float>(2, {}));
    Gradient rows;
    CARLS_RETURN_IF_ERROR(
        Differentiate(call, {call.ReadMemo(2), Values<float>(call.input(3)),
                             Values<float>(call.input(4)), input_gradients,
                             to_temperature[0], train_ ? &rows : nullptr}));
    if (!train_) return call.OutputScalar(1, 0.0f);
    CARLS_ASSIGN_OR_RETURN(const float zero, call.Queue(std::move(rows)));
    return call.OutputScalar(1, zero);
  }

  bool train_;
};

REGISTER_OP("CarlsSampledLossGradient")
    .Input("table: resource")
    .Input("order: resource")
    .Input("memo: uint8")
    .Input("inputs: float")
    .Input("upstream: float")
    .Input("loss_scale: float")
    .Output("inputs_gradient: float")
    .Output("anchor_gradient: float")
    .Output("temperature_gradient: float")
    .Output("offset_gradient: float")
    .Attr("train: bool")
    .CARLS_GRADIENT_INPUTS.SetShapeFn(SetGradientShapes);

class SampledLossGradientOp : public GradientOp {
  using GradientOp::GradientOp;

  absl::Status Differentiate(const Call& call,
                             const Backward& pass) const override {
    CARLS_ASSIGN_OR_RETURN(const auto offset, call.Output<float>(3, {}));
    return SampledLossGradient(call.options(), pass, offset[0], call.threads());
  }
};
CARLS_REGISTER_KERNEL("CarlsSampledLossGradient", SampledLossGradientOp);

// `weights` is empty without `with_weights`.
REGISTER_OP("CarlsSampledLogits")
    .Input("table: resource")
    .Input("anchor: float")
    .Input("positive_keys: key_type")
    .Input("positive_splits: int64")
    .Input("inputs: float")
    .Input("num_samples: int64")
    .Input("temperature: float")
    .Output("logits: float")
    .Output("labels: float")
    .Output("keys: key_type")
    .Output("mask: float")
    .Output("log_expected_counts: float")
    .Output("weights: float")
    .Output("memo: uint8")
    .Attr("key_type: {string, int64}")
    .Attr("dim: int")
    .Attr("sampler: string")
    .Attr("similarity: {'dot', 'cosine'}")
    .Attr("with_weights: bool")
    .Attr("train: bool")
    .Attr("table_id: string")
    .CARLS_TICKET_INPUT.SetShapeFn([](InferenceContext* c) {
      CARLS_ASSIGN_OR_RETURN(const ShapeHandle leading, LeadingShape(c, 4));
      CARLS_ASSIGN_OR_RETURN(const ShapeHandle slots,
                             AppendCount(c, leading, 5));
      CARLS_ASSIGN_OR_RETURN(const ShapeHandle weights, AppendDim(c, slots));
      bool with_weights;
      CARLS_RETURN_IF_ERROR(c->GetAttr("with_weights", &with_weights));
      for (int output : {0, 1, 2, 4}) c->set_output(output, slots);
      c->set_output(3, leading);
      c->set_output(5, with_weights ? weights : c->Vector(int64_t{0}));
      c->set_output(6, c->Vector(c->UnknownDim()));
      return absl::OkStatus();
    });

class SampledLogitsOp : public TableOp {
 public:
  explicit SampledLogitsOp(tf::OpKernelConstruction* context)
      : TableOp(context) {
    OP_REQUIRES_VALUE(sampler_, context, SamplerAttr(context));
    OP_REQUIRES_VALUE(cosine_, context, CosineAttr(context));
    OP_REQUIRES_OK(context, context->GetAttr("with_weights", &with_weights_));
  }

 private:
  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const auto input, ExamplesInput::Read(call, 2));
    CARLS_ASSIGN_OR_RETURN(const int64_t width,
                           call.ReadCount(5, "num_samples"));
    CARLS_ASSIGN_OR_RETURN(const Similarity similarity,
                           call.ReadSimilarity(6, cosine_));
    const tf::TensorShape& shape = input.shape();
    const int64_t dim = call.options().dim;
    // Three outputs, the memo's places and the draw, at four bytes each.
    const double slot_bytes =
        24 + call.KeyBytes() + (with_weights_ ? 4 * dim : 0);
    CARLS_RETURN_IF_ERROR(
        CheckMemory(slot_bytes * shape.num_elements() * width,
                    absl::StrCat("The result for num_samples = ", width)));
    CARLS_ASSIGN_OR_RETURN(const auto logits,
                           call.Output<float>(0, shape, {width}));
    CARLS_ASSIGN_OR_RETURN(const auto labels,
                           call.Output<float>(1, shape, {width}));
    CARLS_ASSIGN_OR_RETURN(const KeyOutput keys,
                           call.OutputKeys(2, shape, {width}));
    CARLS_ASSIGN_OR_RETURN(const auto mask, call.Output<float>(3, shape));
    CARLS_ASSIGN_OR_RETURN(const auto log_counts,
                           call.Output<float>(4, shape, {width}));
    CARLS_ASSIGN_OR_RETURN(const auto weights,
                           with_weights_
                               ? call.Output<float>(5, shape, {width, dim})
                               : call.Output<float>(5, {}, {0}));

    return SampledLogits(
        call.table(),
        {input.examples(similarity),
         {sampler_, static_cast<size_t>(width), true},
         {logits.data(), labels.data(), keys, mask.data(), log_counts.data(),
          with_weights_ ? weights.data() : nullptr},
         call.MemoOutput(6)},
        call.threads());
  }

  Sampler sampler_;
  bool cosine_;
  bool with_weights_;
};
CARLS_REGISTER_KERNEL("CarlsSampledLogits", SampledLogitsOp);

REGISTER_OP("CarlsSampledLogitsGradient")
    .Input("table: resource")
    .Input("order: resource")
    .Input("memo: uint8")
    .Input("inputs: float")
    .Input("upstream: float")
    .Input("loss_scale: float")
    .Input("weights_upstream: float")
    .Output("inputs_gradient: float")
    .Output("anchor_gradient: float")
    .Output("temperature_gradient: float")
    .Attr("train: bool")
    .CARLS_GRADIENT_INPUTS.SetShapeFn(SetGradientShapes);

class SampledLogitsGradientOp : public GradientOp {
  using GradientOp::GradientOp;

  absl::Status Differentiate(const Call& call,
                             const Backward& pass) const override {
    return SampledLogitsGradient(call.options(), pass,
                                 Values<float>(call.input(6)), call.threads());
  }
};
CARLS_REGISTER_KERNEL("CarlsSampledLogitsGradient", SampledLogitsGradientOp);

// Adds the positives of a draw, but only if that draw's arguments are good.
REGISTER_OP("CarlsAddPositives")
    .Input("table: resource")
    .Input("positive_keys: key_type")
    .Input("positive_splits: int64")
    .Input("inputs: float")
    .Input("num_samples: int64")
    .Attr("key_type: {string, int64}")
    .SetShapeFn([](InferenceContext*) { return absl::OkStatus(); });

class AddPositivesOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const auto input, ExamplesInput::Read(call, 1));
    CARLS_ASSIGN_OR_RETURN(const int64_t num_samples,
                           call.ReadCount(4, "num_samples"));
    const Positives positives(input.positives.lists(),
                              call.options().padding_key);
    CARLS_RETURN_IF_ERROR(CheckSlots(positives, num_samples));
    return call.Run(calls::Add{positives.keys});
  }
};
CARLS_REGISTER_KERNEL("CarlsAddPositives", AddPositivesOp);

}  // namespace
}  // namespace carls
