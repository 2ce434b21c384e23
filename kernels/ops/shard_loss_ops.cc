// Ops that compute a sharded table's losses, from what its shards have sent.

#include <algorithm>

#include "kernels/loss/example_loss.h"
#include "kernels/ops/loss_arguments.h"
#include "kernels/shards/fetched_loss.h"
#include "kernels/shards/pair_scores.h"
#include "kernels/shards/score_loss.h"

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
    .SetShapeFn(Shapes(LossOf(3), LeadingOf(3), kVector));

struct FetchedLossOp : OptionsOp {
  using OptionsOp::OptionsOp;
  const DrawRequest attributes = DrawAttrs(def());
  const LossAttrs loss{def()};
  const bool cosine = CosineAttr(def());

  void Run(const Tensors& call) const override {
    const DrawInput draw(call, 0, attributes, loss.hardest);
    const size_t dim = call.options().dim, examples = draw.positives.examples();
    const Shape shape = call.ReadRows(3, "inputs");
    Raise(CheckMemory(4.0 * examples * draw.request.num_samples, "This loss"));
    Raise(LossOfFetchedRows(
        draw.ChooseFrom(call, 8), draw.positives, dim, call.Values(4),
        call.Values(5),
        {{draw.listed.lists(), call.Values(3, "inputs", examples * dim),
          call.ReadSimilarity(7, cosine), loss.hardest},
         draw.request,
         loss.WithOffset(call, 6),
         loss.reduction,
         OutputLoss(call, shape, loss.reduction),
         call.MemoOutput(2)},
        call.threads()));
  }
};
CARLS_REGISTER_KERNEL(CarlsFetchedLoss, FetchedLossOp);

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
    .CARLS_OPTIONS_ATTRS.SetShapeFn(Shapes(AsInput(0), AsInput(1), AsInput(2),
                                           kScalar));

CARLS_KERNEL(CarlsFetchedLossGradient, OptionsOp) {
  Raise(FetchedRowsGradient(
      call.options(),
      {call.ReadMemo(3), call.Values(0), call.Values(4), call.OutputLike(0, 0),
       call.Output<float>(4, {})[0], nullptr},
      call.Output<float>(3, {})[0], call.OutputLike(1, 1),
      call.OutputLike(2, 2), call.threads()));
}

// See Pairs. `beside` is not read: a shard there makes the op run on its task.
#define CARLS_PAIRS_OP(name)                                     \
  REGISTER_OP(name)                                              \
      .Input("inputs: float")                                    \
      .Input("rows: float")                                      \
      .Input("temperature: float")                               \
      .Input("examples: int32")                                  \
      .Input("places: int32")                                    \
      .CARLS_OPTIONS_ATTRS.Attr("similarity: {'dot', 'cosine'}") \
      .Attr("shards: int >= 0")

Pairs ReadPairs(const Tensors& call, bool cosine) {
  call.ReadRows(0, "inputs");
  call.ReadRows(1, "rows");
  const Pairs pairs = {static_cast<size_t>(call.options().dim),
                       call.Values(0),
                       call.Values(1),
                       call.Values<int32_t>(3),
                       call.Values<int32_t>(4),
                       call.ReadSimilarity(2, cosine)};
  Raise(pairs.Check());
  return pairs;
}

CARLS_PAIRS_OP("CarlsPairScores")
    .Input("beside: shards * resource")
    .Output("scores: float")
    .SetShapeFn(Shapes(AsInput(3)));

CARLS_KERNEL(CarlsPairScores, OptionsOp) {
  ScorePairs(ReadPairs(call, CosineAttr(def())), call.OutputLike(0, 3),
             call.threads());
}

CARLS_PAIRS_OP("CarlsPairScoresGradient")
    .Input("upstream: float")
    .Input("beside: shards * resource")
    .Output("to_inputs: float")
    .Output("to_rows: float")
    .Output("to_temperature: float")
    .SetShapeFn(Shapes(AsInput(0), AsInput(1), kScalar));

CARLS_KERNEL(CarlsPairScoresGradient, OptionsOp) {
  const Pairs pairs = ReadPairs(call, CosineAttr(def()));
  call.OutputScalars<float>(
      2, PairGradients(pairs, call.Values(5, "upstream", pairs.places.size()),
                       call.OutputLike(0, 0), call.OutputLike(1, 1),
                       call.threads()));
}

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
    .SetShapeFn(Shapes(LossOf(1), LeadingOf(1), AsInput(0), AsInput(1),
                       LeadingOf(1)));

struct ScoreLossOp : OptionsOp {
  using OptionsOp::OptionsOp;
  const LossAttrs loss{def()};
  const Redraws redraws = Attr<bool>(def(), "with_replacement")
                              ? Redraws::kPerExample
                              : Redraws::kNone;

  void Run(const Tensors& call) const override {
    const ListedPositives lists(call, 5, loss.hardest);
    const int64_t examples = lists.positives.examples();
    const size_t own = lists.positives.keys.size();
    const Shape shape = call.shape(1);
    if (shape.size() != 2 || shape[0] != examples)
      Refuse("negative_scores has shape ", ShapeText(shape), ", but must have ",
             examples, " rows.");
    // The scores turn into their slopes.
    const auto to_positives = call.OutputLike(2, 0),
               to_negatives = call.OutputLike(3, 1);
    std::copy_n(call.Values(0, "positive_scores", own).begin(), own,
                to_positives.begin());
    std::copy_n(call.Values(1).begin(), to_negatives.size(),
                to_negatives.begin());
    LossOfScores(
        {to_positives, call.Values(3, "positive_log_counts", own), to_negatives,
         call.Values(4, "negative_log_counts", to_negatives.size()),
         call.Output<float>(4, {examples})},
        lists.positives,
        ExampleLoss(loss.WithOffset(call, 2), redraws,
                    call.ReadCount(8, "num_samples"),
                    call.ReadScalar<int64_t>(9, "table_size")),
        loss.reduction, OutputLoss(call, {examples}, loss.reduction));
  }
};
CARLS_REGISTER_KERNEL(CarlsScoreLoss, ScoreLossOp);

}  // namespace
}  // namespace carls
