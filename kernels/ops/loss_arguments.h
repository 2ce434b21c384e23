// The arguments that the ops of the losses and of their draws have in common.
#pragma once

#include <vector>

#include "kernels/loss/losses.h"
#include "kernels/model/draw.h"
#include "kernels/model/positives.h"
#include "kernels/ops/tensors.h"
#include "kernels/shards/choice.h"

namespace carls {

// Three inputs in a row: the positives, their row splits, and the inputs.
struct ExamplesInput {
  ExamplesInput(const Tensors& call, int index)
      : shape(call.ReadRows(index + 2, "inputs")),
        inputs(call.Values(index + 2)),
        positives(call.arguments().ReadLists(call.ListsOf(index),
                                             "positive_keys", shape)) {}

  Examples examples(Similarity similarity, size_t hardest = 0) const {
    return {positives.lists(), inputs, similarity, hardest};
  }

  const Shape shape;
  const absl::Span<const float> inputs;
  const CheckedLists positives;
};
#define CARLS_EXAMPLES_INPUTS          \
  Input("positive_keys: key_type")     \
      .Input("positive_splits: int64") \
      .Input("inputs: float")          \
      .Attr("key_type: {string, int64}")

inline Reduction ReductionAttr(const tf::NodeDef& op) {
  const std::string name = Attr(op, "reduction");
  return name == "mean"  ? Reduction::kMean
         : name == "sum" ? Reduction::kSum
                         : Reduction::kNone;
}

// Outputs 0 and 1 of a loss.
inline LossOutputs OutputLoss(const Tensors& call, const Shape& shape,
                              Reduction reduction) {
  return {
      call.Output<float>(0, reduction == Reduction::kNone ? shape : Shape()),
      call.Output<float>(1, shape)};
}

// How many entries at the end of each list of positives are not. See Positives.
inline size_t HardestAttr(const tf::NodeDef& op) {
  const auto hardest = Attr<int64_t>(op, "hardest");
  Raise(CheckRange("hardest", hardest, 0, kMaxCount));
  return hardest;
}

// The attributes that choose an objective and its reduction.
struct LossAttrs {
  explicit LossAttrs(const tf::NodeDef& op)
      : has_offset(Attr<bool>(op, "has_offset")),
        reduction(ReductionAttr(op)),
        hardest(HardestAttr(op)) {
    objective.correct = Attr<bool>(op, "correct");
    objective.divide_labels = Attr<bool>(op, "divide_labels");
    if (Attr(op, "objective") != "sigmoid") return;
    objective.kind = Objective::Kind::kSigmoid;
    if (hardest > 0)
      Refuse("hardest is ", hardest, ", but the sigmoid loss takes none.");
  }

  Objective WithOffset(const Tensors& call, int index) const {
    Objective result = objective;
    if (has_offset) result.offset = call.ReadScalar<float>(index, "offset");
    Raise(Check(result));
    return result;
  }

  Objective objective;
  const bool has_offset;
  const Reduction reduction;
  const size_t hardest;
};
#define CARLS_LOSS_ATTRS                          \
  Attr("objective: {'softmax', 'sigmoid'}")       \
      .Attr("reduction: {'mean', 'sum', 'none'}") \
      .Attr("has_offset: bool = false")           \
      .Attr("correct: bool = true")               \
      .Attr("divide_labels: bool = false")        \
      .Attr("hardest: int = 0")

// Two inputs in a row, as CarlsListPositives gives them: keys and their starts.
struct ListedPositives {
  ListedPositives(const Tensors& call, int index, size_t hardest = 0)
      : listed(Read(call, index)),
        positives(listed.lists(), call.options().padding_key, hardest) {}

  static CheckedLists Read(const Tensors& call, int index) {
    const int64_t starts = call.input(index + 1).NumElements();
    Raise(CheckRange("The size of starts", starts, 1, kMaxBatch));
    return call.arguments().ReadLists(call.ListsOf(index), "positive_keys",
                                      {starts - 1});
  }

  const CheckedLists listed;
  const Positives positives;
};

inline DrawRequest DrawAttrs(const tf::NodeDef& op) {
  return {SamplerAttr(op), 0, Attr<bool>(op, "fill_masked"),
          Attr<bool>(op, "inference")};
}

// Those of a draw across shards: these lists, and then num_samples.
struct DrawInput : ListedPositives {
  DrawInput(const Tensors& call, int index, const DrawRequest& attributes,
            size_t hardest = 0)
      : ListedPositives(call, index, hardest), request(attributes) {
    request.num_samples = call.ReadCount(index + 2, "num_samples");
    Raise(CheckSlots(positives, request.num_samples));
  }

  // The inputs from `first` on are the shards' offers.
  Sample ChooseFrom(const Tensors& call, int first) const {
    std::vector<absl::string_view> offers;
    for (int i = first; i < call.input_count(); ++i)
      offers.push_back(call.ReadMemo(i));
    return ValueOf(Choose(offers, call.options().key_type, request, positives));
  }

  DrawRequest request;
};
#define CARLS_DRAW_ARGUMENTS             \
  Input("keys: key_type")                \
      .Input("starts: int64")            \
      .Input("num_samples: int64")       \
      .Attr("key_type: {string, int64}") \
      .Attr("sampler: string")           \
      .Attr("fill_masked: bool")         \
      .Attr("inference: bool")

}  // namespace carls
