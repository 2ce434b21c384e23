// Ops that find the negatives of a loss among a table's shards.

#include <algorithm>

#include "kernels/loss/logits.h"
#include "kernels/ops/loss_arguments.h"
#include "kernels/ops/table_op.h"

namespace carls {
namespace {

// Checks a loss's arguments, and gives its positives as one list with each
// example's start. For each distinct positive, `sources` has its place in that
// list and `examples` its example.
REGISTER_OP("CarlsListPositives")
    .CARLS_OPTIONS_ATTRS.CARLS_EXAMPLES_INPUTS.Input("num_samples: int64")
    .Input("temperature: float")
    .Input("offset: float")
    .Output("keys: key_type")
    .Output("starts: int64")
    .Output("sources: int32")
    .Output("examples: int32")
    .Output("counts: int32")
    .Attr("sampled: bool")
    .Attr("hardest: int = 0")
    .SetShapeFn(Shapes(kVector));

struct ListPositivesOp : OptionsOp {
  using OptionsOp::OptionsOp;
  const bool sampled = Attr<bool>(def(), "sampled");
  const size_t hardest = HardestAttr(def());

  void Run(const Tensors& call) const override {
    const ExamplesInput input(call, 0);
    const KeyLists lists = input.positives.lists();
    const Positives positives(lists, call.options().padding_key, hardest);
    const int64_t slots = call.ReadCount(3, "num_samples");
    call.ReadSimilarity(4, false);
    Raise(CheckFinite("offset", call.ReadScalar<float>(5, "offset")));
    if (sampled) Raise(CheckSlots(positives, slots));
    std::vector<int32_t> examples, counts;
    for (size_t i = 0; i < positives.examples(); ++i)
      examples.insert(examples.end(), counts.emplace_back(positives.count(i)),
                      i);
    call.OutputKeyList(0, lists.keys);
    call.OutputCopy<int64_t>(1, lists.starts);
    call.OutputCopy<int32_t>(2, positives.sources);
    call.OutputCopy<int32_t>(3, examples);
    call.OutputCopy<int32_t>(4, counts);
  }
};
CARLS_REGISTER_KERNEL(CarlsListPositives, ListPositivesOp);

CARLS_TABLE_OP("CarlsOffer")
    .CARLS_DRAW_ARGUMENTS.Output("offer: uint8")
    .SetShapeFn(Shapes(kVector));

struct OfferOp : TableOp {
  using TableOp::TableOp;
  const DrawRequest attributes = DrawAttrs(def());

  void Run(const Call& call) const override {
    const DrawInput draw(call, 1, attributes);
    Raise(CheckMemory(80.0 * draw.request.Lists(draw.positives) *
                          draw.request.Width(draw.positives),
                      "This draw"));
    Raise(call.local().DrawWithTimes(draw.request, draw.positives,
                                     call.MemoOutput(0), call.threads()));
  }
};
CARLS_REGISTER_KERNEL(CarlsOffer, OfferOp);

// The draw of these offers. `negatives` are distinct, and `trained` says which
// of them an unmasked example has. A slot is a place in `negatives`, or -1.
// With `lay_out`, the slots are those of CarlsSampledLogits, and each is a
// place in `keys` followed by `negatives`.
REGISTER_OP("CarlsChoose")
    .CARLS_DRAW_ARGUMENTS.Input("offers: shards * uint8")
    .Output("negatives: key_type")
    .Output("trained: bool")
    .Output("positive_log_counts: float")
    .Output("slots: int32")
    .Output("log_counts: float")
    .Output("table_size: int64")
    .CARLS_OPTIONS_ATTRS.Attr("shards: int >= 1")
    .Attr("lay_out: bool")
    .SetShapeFn(Shapes(kVector, kVector, kVector, OfRank<2>, OfRank<2>,
                       kScalar));

void OutputTrained(const Tensors& call, const DrawInput& draw,
                   const Sample& sample) {
  const auto trained =
      call.Output<bool>(1, {static_cast<int64_t>(sample.negatives.size())});
  const bool shared = draw.request.sampler.shared;
  std::fill(trained.begin(), trained.end(),
            shared && !draw.positives.unmasked.empty());
  if (shared) return;
  for (size_t example : draw.positives.unmasked) {
    for (int32_t place :
         sample.slots.span().subspan(example * sample.width, sample.width)) {
      if (place != Sample::kVoid) trained[place] = true;
    }
  }
}

struct ChooseOp : OptionsOp {
  using OptionsOp::OptionsOp;
  const DrawRequest attributes = DrawAttrs(def());
  const bool lay_out = Attr<bool>(def(), "lay_out");

  void Run(const Tensors& call) const override {
    const DrawInput draw(call, 0, attributes);
    const Positives& positives = draw.positives;
    const Sample sample = draw.ChooseFrom(call, 3);
    call.OutputKeyList(0, sample.keys.keys());
    OutputTrained(call, draw, sample);
    call.OutputCopy<float>(2, sample.positive_log_counts.span());
    call.OutputScalars<int64_t>(5, sample.table_size);

    const int64_t count =
        lay_out ? positives.examples() : draw.request.Lists(positives);
    const int64_t width = lay_out ? draw.request.num_samples : sample.width;
    const auto slots = call.Output<int32_t>(3, {count, width});
    const auto log_counts = call.Output<float>(4, {count, width});
    if (!lay_out) {
      std::copy(sample.slots.begin(), sample.slots.end(), slots.begin());
      std::copy(sample.log_counts.begin(), sample.log_counts.end(),
                log_counts.begin());
      return;
    }
    for (int64_t i = 0; i < count; ++i)
      PlaceSlots(sample, positives, draw.request.sampler.shared, i,
                 slots.subspan(i * width, width), &log_counts[i * width]);
    const int32_t own = positives.keys.size();
    for (int32_t& place : slots) {
      if (place != Sample::kVoid)
        place = place < own ? positives.sources[place]
                            : place - own + draw.listed.keys.size();
    }
  }
};
CARLS_REGISTER_KERNEL(CarlsChoose, ChooseOp);

}  // namespace
}  // namespace carls
