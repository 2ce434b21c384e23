// Ops that find the negatives of a loss among a table's shards.

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/base/memory.h"
#include "kernels/base/status.h"
#include "kernels/loss/logits.h"
#include "kernels/model/draw.h"
#include "kernels/model/options.h"
#include "kernels/model/positives.h"
#include "kernels/model/similarity.h"
#include "kernels/ops/draw_arguments.h"
#include "kernels/ops/loss_arguments.h"
#include "kernels/ops/table_op.h"
#include "kernels/ops/tensors.h"
#include "kernels/store/local_store.h"
#include "tensorflow/core/framework/common_shape_fns.h"

namespace carls {
namespace {

// Checks a loss's arguments, and gives its positives as one list with each
// example's start. For each distinct positive, `sources` has its place in that
// list and `examples` its example.
REGISTER_OP("CarlsListPositives")
    .Input("positive_keys: key_type")
    .Input("positive_splits: int64")
    .Input("inputs: float")
    .Input("num_samples: int64")
    .Input("temperature: float")
    .Input("offset: float")
    .Output("keys: key_type")
    .Output("starts: int64")
    .Output("sources: int32")
    .Output("examples: int32")
    .Output("counts: int32")
    .CARLS_OPTIONS_ATTRS.Attr("key_type: {string, int64}")
    .Attr("sampled: bool")
    .Attr("hardest: int = 0")
    .SetShapeFn(VectorOutputs);

class ListPositivesOp : public OptionsOp {
 public:
  explicit ListPositivesOp(tf::OpKernelConstruction* context)
      : OptionsOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("sampled", &sampled_));
    OP_REQUIRES_VALUE(hardest_, context, HardestAttr(context));
  }

 private:
  absl::Status Run(const Tensors& call) const override {
    CARLS_ASSIGN_OR_RETURN(const auto input, ExamplesInput::Read(call, 0));
    const Positives positives(input.positives.lists(),
                              call.options().padding_key, hardest_);
    CARLS_ASSIGN_OR_RETURN(const int64_t slots,
                           call.ReadCount(3, "num_samples"));
    CARLS_RETURN_IF_ERROR(call.ReadSimilarity(4, false).status());
    CARLS_ASSIGN_OR_RETURN(const float offset,
                           call.ReadScalar<float>(5, "offset"));
    CARLS_RETURN_IF_ERROR(CheckFinite("offset", offset));
    if (sampled_) CARLS_RETURN_IF_ERROR(CheckSlots(positives, slots));
    std::vector<int32_t> examples, counts;
    for (size_t i = 0; i < positives.examples(); ++i)
      examples.insert(examples.end(), counts.emplace_back(positives.count(i)),
                      i);
    CARLS_RETURN_IF_ERROR(call.OutputKeyList(0, input.positives.keys));
    CARLS_RETURN_IF_ERROR(call.OutputCopy<int64_t>(1, input.positives.starts));
    CARLS_RETURN_IF_ERROR(call.OutputCopy<int32_t>(2, positives.sources));
    CARLS_RETURN_IF_ERROR(call.OutputCopy<int32_t>(3, examples));
    return call.OutputCopy<int32_t>(4, counts);
  }

  bool sampled_;
  size_t hardest_;
};
CARLS_REGISTER_KERNEL("CarlsListPositives", ListPositivesOp);

REGISTER_OP("CarlsOffer")
    .Input("table: resource")
    .CARLS_DRAW_ARGUMENTS.Output("offer: uint8")
    .SetShapeFn(VectorOutputs);

class OfferOp : public TableOp {
 public:
  explicit OfferOp(tf::OpKernelConstruction* context) : TableOp(context) {
    OP_REQUIRES_VALUE(request_, context, DrawAttrs(context));
  }

 private:
  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const auto input,
                           DrawInput::Read(call, 1, request_));
    const auto& [lists, positives, request] = input;
    CARLS_RETURN_IF_ERROR(
        CheckMemory(80.0 * request.Lists(positives) * request.Width(positives),
                    "This draw"));
    CARLS_ASSIGN_OR_RETURN(LocalStore * store, call.local());
    return store->DrawWithTimes(request, positives, call.MemoOutput(0),
                                call.threads());
  }

  DrawRequest request_;
};
CARLS_REGISTER_KERNEL("CarlsOffer", OfferOp);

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
    .SetShapeFn([](InferenceContext* c) {
      for (int i : {0, 1, 2}) c->set_output(i, c->UnknownShapeOfRank(1));
      for (int i : {3, 4}) c->set_output(i, c->UnknownShapeOfRank(2));
      c->set_output(5, c->Scalar());
      return absl::OkStatus();
    });

class ChooseOp : public OptionsOp {
 public:
  explicit ChooseOp(tf::OpKernelConstruction* context) : OptionsOp(context) {
    OP_REQUIRES_VALUE(request_, context, DrawAttrs(context));
    OP_REQUIRES_OK(context, context->GetAttr("lay_out", &lay_out_));
  }

 private:
  absl::Status Run(const Tensors& call) const override {
    CARLS_ASSIGN_OR_RETURN(const auto input,
                           DrawInput::Read(call, 0, request_));
    CARLS_ASSIGN_OR_RETURN(const Sample sample, input.ChooseFrom(call, 3));
    const auto& [lists, positives, request] = input;
    CARLS_RETURN_IF_ERROR(call.OutputKeyList(0, sample.keys.keys()));
    CARLS_RETURN_IF_ERROR(OutputTrained(call, input, sample));
    CARLS_RETURN_IF_ERROR(
        call.OutputCopy<float>(2, sample.positive_log_counts.span()));
    CARLS_RETURN_IF_ERROR(call.OutputScalar(5, sample.table_size));

    const int64_t count =
        lay_out_ ? positives.examples() : request.Lists(positives);
    const int64_t width = lay_out_ ? request.num_samples : sample.width;
    CARLS_ASSIGN_OR_RETURN(const auto slots,
                           call.Output<int32_t>(3, {}, {count, width}));
    CARLS_ASSIGN_OR_RETURN(const auto log_counts,
                           call.Output<float>(4, {}, {count, width}));
    if (!lay_out_) {
      std::copy(sample.slots.begin(), sample.slots.end(), slots.begin());
      std::copy(sample.log_counts.begin(), sample.log_counts.end(),
                log_counts.begin());
      return absl::OkStatus();
    }
    for (int64_t i = 0; i < count; ++i)
      PlaceSlots(sample, positives, request.sampler.shared, i,
                 slots.subspan(i * width, width), &log_counts[i * width]);
    const int32_t own = positives.keys.size();
    for (int32_t& place : slots) {
      if (place != Sample::kVoid)
        place = place < own ? positives.sources[place]
                            : place - own + lists.keys.size();
    }
    return absl::OkStatus();
  }

  static absl::Status OutputTrained(const Tensors& call, const DrawInput& input,
                                    const Sample& sample) {
    CARLS_ASSIGN_OR_RETURN(
        const auto trained,
        call.Output<bool>(1, {},
                          {static_cast<int64_t>(sample.negatives.size())}));
    const bool shared = input.request.sampler.shared;
    std::fill(trained.begin(), trained.end(),
              shared && !input.positives.unmasked.empty());
    if (shared) return absl::OkStatus();
    for (size_t example : input.positives.unmasked) {
      for (int32_t place :
           sample.slots.span().subspan(example * sample.width, sample.width)) {
        if (place != Sample::kVoid) trained[place] = true;
      }
    }
    return absl::OkStatus();
  }

  DrawRequest request_;
  bool lay_out_;
};
CARLS_REGISTER_KERNEL("CarlsChoose", ChooseOp);

}  // namespace
}  // namespace carls
