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
// The positives as CarlsListPositives gives them.
inline const Specs kListed = {"keys: key_type", "starts: int64"};

// A list of positives for each example of a batch of this `shape`.
struct PositivesInput {
  PositivesInput(const Tensors& call, const Shape& shape, const KeyArray& keys,
                 size_t hardest = 0)
      : shape(shape),
        lists(call.arguments().ReadLists(keys, "positive_keys", shape)),
        positives(lists.lists(), call.options().padding_key, hardest) {}

  // With the input "inputs", and the similarity.
  Examples ReadExamples(const Tensors& call) const {
    const size_t dim = call.options().width();
    return {positives,
            {call.Values("inputs", positives.examples() * dim), dim,
             call.ReadSimilarity(), call.threads()}};
  }

  const Shape shape;
  const CheckedLists lists;
  const Positives positives;
};

// From kExamples.
inline PositivesInput ReadPositives(const Tensors& call, size_t hardest = 0) {
  return {call, call.ReadRows("inputs"),
          call.ListsOf("positive_keys", "positive_splits"), hardest};
}

// From kListed.
inline PositivesInput ReadListed(const Tensors& call, size_t hardest = 0) {
  const KeyArray keys = call.ListsOf("keys", "starts");
  const int64_t starts = keys.splits.size();
  CheckRange("The size of starts", starts, 1, kMaxBatch);
  return {call, {starts - 1}, keys, hardest};
}

inline const Specs kReduction = {"reduction: {'mean', 'sum', 'none'}"};
// The first outputs of a loss.
inline const Specs kLoss = {"loss: float", "positive_counts: float"};

inline LossOutputs OutputLoss(const Tensors& call, const Shape& shape) {
  const std::string name = call.Attr("reduction");
  const Reduction reduction = name == "mean"  ? Reduction::kMean
                              : name == "sum" ? Reduction::kSum
                                              : Reduction::kNone;
  return {reduction, call.Output<float>(0, name == "none" ? shape : Shape()),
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

// A draw across shards has these attributes, kListed and "num_samples".
inline const Specs kDraw = {kKeyType[0], "sampler: string", "fill_masked: bool",
                            "inference: bool"};

inline DrawRequest ReadDraw(const Tensors& call, const Positives& positives) {
  const size_t num_samples = call.ReadCount("num_samples");
  CheckSlots(positives, num_samples);
  return {SamplerAttr(call.context()->op_kernel().def()), num_samples,
          call.Attr<bool>("fill_masked"), call.Attr<bool>("inference")};
}

inline Sample ChooseFromOffers(const Tensors& call, const DrawRequest& request,
                               const Positives& positives) {
  std::vector<absl::string_view> offers;
  for (const tf::Tensor& offer : call.list("offers"))
    offers.push_back(offer.tensor_data());
  return Choose(offers, call.options().key_type, request, positives);
}

}  // namespace carls
