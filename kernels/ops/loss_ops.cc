// The sampled losses and their gradients. The forward ops' `anchor`, `probe`
// and `table_id` and the gradient ops' `order` are explained in read_ops.cc.

#include "kernels/client/forward.h"
#include "kernels/loss/loss_gradient.h"
#include "kernels/ops/loss_arguments.h"
#include "kernels/ops/table_op.h"

namespace carls {
namespace {

CARLS_TABLE_OP("CarlsSampledLoss")
    .Input("anchor: float")
    .CARLS_EXAMPLES_INPUTS.Input("num_samples: int64")
    .Input("offset: float")
    .Input("temperature: float")
    .Output("loss: float")
    .Output("positive_counts: float")
    .Output("memo: uint8")
    .Output("probe: float")
    .Attr("sampler: string")
    .Attr("similarity: {'dot', 'cosine'}")
    .CARLS_LOSS_ATTRS.Attr("train: bool")
    .Attr("table_id: string")
    .Attr("inference: bool = false")
    .CARLS_TICKET_INPUT.SetShapeFn(Shapes(LossOf(4), LeadingOf(4), kVector,
                                          kScalar));

struct SampledLossOp : TableOp {
  using TableOp::TableOp;
  const Sampler sampler = SamplerAttr(def());
  const bool cosine = CosineAttr(def());
  const LossAttrs loss{def()};
  const bool inference = Attr<bool>(def(), "inference");

  void Run(const Call& call) const override {
    const ExamplesInput input(call, 2);
    const size_t num_samples = call.ReadCount(5, "num_samples");
    call.OutputScalars(3, 0.0f);
    Raise(SampledLoss(
        call.client(),
        {input.examples(call.ReadSimilarity(7, cosine), loss.hardest),
         {sampler, num_samples, false, inference},
         loss.WithOffset(call, 6),
         loss.reduction,
         OutputLoss(call, input.shape, loss.reduction),
         call.MemoOutput(2)},
        call.threads()));
  }
};
CARLS_REGISTER_KERNEL(CarlsSampledLoss, SampledLossOp);

// `weights` is empty without `with_weights`.
CARLS_TABLE_OP("CarlsSampledLogits")
    .Input("anchor: float")
    .CARLS_EXAMPLES_INPUTS.Input("num_samples: int64")
    .Input("temperature: float")
    .Output("logits: float")
    .Output("labels: float")
    .Output("keys: key_type")
    .Output("mask: float")
    .Output("log_expected_counts: float")
    .Output("weights: float")
    .Output("memo: uint8")
    .Attr("dim: int")
    .Attr("sampler: string")
    .Attr("similarity: {'dot', 'cosine'}")
    .Attr("with_weights: bool")
    .Attr("train: bool")
    .Attr("table_id: string")
    .CARLS_TICKET_INPUT.SetShapeFn([](InferenceContext* c) {
      const ShapeRule slots = Joined(LeadingOf(4), SizedBy(5));
      const auto weights = [&](InferenceContext* c) {
        return Attr<bool>(c, "with_weights") ? RowsIn(slots)(c)
                                             : c->Vector(int64_t{0});
      };
      return Shapes(slots, slots, slots, LeadingOf(4), slots, weights,
                    kVector)(c);
    });

struct SampledLogitsOp : TableOp {
  using TableOp::TableOp;
  const Sampler sampler = SamplerAttr(def());
  const bool cosine = CosineAttr(def());
  const bool with_weights = Attr<bool>(def(), "with_weights");

  void Run(const Call& call) const override {
    const ExamplesInput input(call, 2);
    const size_t width = call.ReadCount(5, "num_samples");
    const int64_t dim = call.options().dim;
    // Three outputs, the memo's places and the draw, at four bytes each.
    const double slot_bytes =
        24 + call.KeyBytes() + (with_weights ? 4 * dim : 0);
    Raise(CheckMemory(slot_bytes * ElementCount(input.shape) * width,
                      absl::StrCat("The result for num_samples = ", width)));
    const Shape slots = WithAxis(input.shape, width);
    const auto floats = [&](int index, const Shape& shape) {
      return call.Output<float>(index, shape).data();
    };
    float* weights = floats(5, with_weights ? WithAxis(slots, dim) : Shape{0});
    Raise(SampledLogits(call.client(),
                        {input.examples(call.ReadSimilarity(6, cosine)),
                         {sampler, width, true},
                         {floats(0, slots), floats(1, slots),
                          call.OutputKeys(2, slots), floats(3, input.shape),
                          floats(4, slots), with_weights ? weights : nullptr},
                         call.MemoOutput(6)},
                        call.threads()));
  }
};
CARLS_REGISTER_KERNEL(CarlsSampledLogits, SampledLogitsOp);

// A backward pass that gives the inputs their gradient and, with `train`,
// queues that of the rows.
#define CARLS_LOSS_GRADIENT_OP(name)         \
  CARLS_TABLE_OP(name)                       \
      .Input("order: resource")              \
      .Input("memo: uint8")                  \
      .Input("inputs: float")                \
      .Input("upstream: float")              \
      .Input("loss_scale: float")            \
      .Output("inputs_gradient: float")      \
      .Output("anchor_gradient: float")      \
      .Output("temperature_gradient: float") \
      .Attr("train: bool")                   \
      .SetShapeFn(Shapes(AsInput(3), kScalar))

CARLS_LOSS_GRADIENT_OP("CarlsSampledLossGradient")
    .Output("offset_gradient: float")
    .CARLS_GRADIENT_INPUTS;
CARLS_LOSS_GRADIENT_OP("CarlsSampledLogitsGradient")
    .Input("weights_upstream: float")
    .CARLS_GRADIENT_INPUTS;

struct GradientOp : TableOp {
  using TableOp::TableOp;
  const bool train = Attr<bool>(def(), "train");
  const bool of_logits = type_string() == "CarlsSampledLogitsGradient";

  void Run(const Call& call) const override {
    Gradient rows;
    const Backward pass = {call.ReadMemo(2),
                           call.Values(3),
                           call.Values(4),
                           call.OutputLike(0, 3),
                           call.Output<float>(2, {})[0],
                           train ? &rows : nullptr};
    Raise(of_logits ? SampledLogitsGradient(call.options(), pass,
                                            call.Values(6), call.threads())
                    : SampledLossGradient(call.options(), pass,
                                          call.Output<float>(3, {})[0],
                                          call.threads()));
    call.OutputScalars(1, train ? call.Queue(std::move(rows)) : 0.0f);
  }
};
CARLS_REGISTER_KERNEL(CarlsSampledLossGradient, GradientOp);
CARLS_REGISTER_KERNEL(CarlsSampledLogitsGradient, GradientOp);

// Adds the positives of a draw, but only if that draw's arguments are good.
CARLS_TABLE_OP("CarlsAddPositives")
    .CARLS_EXAMPLES_INPUTS.Input("num_samples: int64")
    .SetShapeFn(Shapes());

CARLS_KERNEL(CarlsAddPositives, TableOp) {
  const ExamplesInput input(call, 1);
  const Positives positives(input.positives.lists(),
                            call.options().padding_key);
  Raise(CheckSlots(positives, call.ReadCount(4, "num_samples")));
  call.Run(calls::Add{positives.keys});
}

}  // namespace
}  // namespace carls
