// The arguments that the ops of the losses and of their draws have in common.
#pragma once

#include <vector>

#include "kernels/loss/losses.h"
#include "kernels/model/draw.h"
#include "kernels/model/positives.h"
#include "kernels/ops/tensors.h"
#include "kernels/shards/choice.h"

namespace carls {

inline const Specs kExamples = {"positive_keys: key_type",
                                "positive_splits: int64", "inputs: float"};

struct ExamplesInput {
  explicit ExamplesInput(const Tensors& call, Input keys = "positive_keys",
                         Input splits = "positive_splits")
      : shape(call.ReadRows("inputs")),
        inputs(call.Values("inputs")),
        positives(call.arguments().ReadLists(call.ListsOf(keys, splits),
                                             "positive_keys", shape)) {}

  Examples examples(Similarity similarity, size_t hardest = 0) const {
    return {positives.lists(), inputs, similarity, hardest};
  }

  const Shape shape;
  const absl::Span<const float> inputs;
  const CheckedLists positives;
};

inline const Specs kReduction = {"reduction: {'mean', 'sum', 'none'}"};

inline Reduction ReadReduction(const Tensors& call) {
  const std::string name = call.Attr("reduction");
  return name == "mean"  ? Reduction::kMean
         : name == "sum" ? Reduction::kSum
                         : Reduction::kNone;
}

// The first outputs of a loss.
inline const Specs kLoss = {"loss: float", "positive_counts: float"};

inline LossOutputs OutputLoss(const Tensors& call, const Shape& shape) {
  const bool reduces = ReadReduction(call) != Reduction::kNone;
  return {call.Output<float>(0, reduces ? Shape() : shape),
          call.Output<float>(1, shape)};
}

// How many entries at the end of each list of positives are not. See Positives.
inline size_t ReadHardest(const Tensors& call) {
  const auto hardest = call.Attr<int64_t>("hardest");
  CheckRange("hardest", hardest, 0, kMaxCount);
  return hardest;
}

inline const Specs kObjective = {
    "objective: {'softmax', 'sigmoid'}", kReduction[0],
    "has_offset: bool = false",          "correct: bool = true",
    "divide_labels: bool = false",       "hardest: int = 0"};

// From those attributes, and the input "offset".
inline Objective ReadObjective(const Tensors& call) {
  Objective objective;
  objective.correct = call.Attr<bool>("correct");
  objective.divide_labels = call.Attr<bool>("divide_labels");
  if (call.Attr("objective") == "sigmoid") {
    objective.kind = Objective::Kind::kSigmoid;
    if (const size_t hardest = ReadHardest(call); hardest > 0)
      Refuse("hardest is ", hardest, ", but the sigmoid loss takes none.");
  }
  if (call.Attr<bool>("has_offset"))
    objective.offset = call.ReadScalar("offset");
  Check(objective);
  return objective;
}

// As CarlsListPositives gives them.
inline const Specs kListed = {"keys: key_type", "starts: int64"};

struct ListedPositives {
  explicit ListedPositives(const Tensors& call, size_t hardest = 0)
      : listed(Read(call)),
        positives(listed.lists(), call.options().padding_key, hardest) {}

  static CheckedLists Read(const Tensors& call) {
    const KeyArray keys = call.ListsOf("keys", "starts");
    const int64_t starts = keys.splits.size();
    CheckRange("The size of starts", starts, 1, kMaxBatch);
    return call.arguments().ReadLists(keys, "positive_keys", {starts - 1});
  }

  const CheckedLists listed;
  const Positives positives;
};

// A draw across shards has these attributes, kListed and "num_samples".
inline const Specs kDraw = {kKeyType[0], "sampler: string", "fill_masked: bool",
                            "inference: bool"};

struct DrawInput : ListedPositives {
  explicit DrawInput(const Tensors& call, size_t hardest = 0)
      : ListedPositives(call, hardest),
        request{SamplerAttr(call.context()->op_kernel().def()),
                call.ReadCount("num_samples"), call.Attr<bool>("fill_masked"),
                call.Attr<bool>("inference")} {
    CheckSlots(positives, request.num_samples);
  }

  Sample ChooseFromOffers(const Tensors& call) const {
    std::vector<absl::string_view> offers;
    for (const tf::Tensor& offer : call.list("offers"))
      offers.push_back(offer.tensor_data());
    return Choose(offers, call.options().key_type, request, positives);
  }

  const DrawRequest request;
};

}  // namespace carls
