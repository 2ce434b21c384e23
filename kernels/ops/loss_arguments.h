// The arguments that the ops of the losses have in common.
#pragma once

#include <string>

#include "kernels/base/limits.h"
#include "kernels/base/status.h"
#include "kernels/loss/losses.h"
#include "kernels/model/keys.h"
#include "kernels/model/options.h"
#include "kernels/model/similarity.h"
#include "kernels/ops/tensors.h"

namespace carls {

// Three inputs in a row: the positives, their row splits, and the inputs.
struct ExamplesInput {
  static absl::StatusOr<ExamplesInput> Read(const Tensors& call, int index) {
    ExamplesInput result;
    CARLS_ASSIGN_OR_RETURN(result.inputs, call.ReadRows(index + 2, "inputs"));
    CARLS_ASSIGN_OR_RETURN(
        result.positives,
        call.ReadKeyLists(index, "positive_keys", result.inputs.leading));
    return result;
  }

  Examples examples(Similarity similarity, size_t hardest = 0) const {
    return {positives.lists(), inputs.values, similarity, hardest};
  }
  const tf::TensorShape& shape() const { return inputs.leading; }

  KeyListViews positives;
  RowsInput inputs;
};

template <class Context>
absl::StatusOr<Reduction> ReductionAttr(Context* context) {
  std::string name;
  CARLS_RETURN_IF_ERROR(context->GetAttr("reduction", &name));
  return name == "mean"  ? Reduction::kMean
         : name == "sum" ? Reduction::kSum
                         : Reduction::kNone;
}

// Outputs 0 and 1 of a loss.
inline absl::StatusOr<LossOutputs> AllocateLoss(const Tensors& call,
                                                const tf::TensorShape& shape,
                                                Reduction reduction) {
  LossOutputs outputs;
  CARLS_ASSIGN_OR_RETURN(
      outputs.loss,
      call.Output<float>(
          0, reduction == Reduction::kNone ? shape : tf::TensorShape()));
  CARLS_ASSIGN_OR_RETURN(outputs.positive_counts, call.Output<float>(1, shape));
  return outputs;
}

inline absl::Status SetLossShapes(InferenceContext* c, int inputs) {
  CARLS_ASSIGN_OR_RETURN(const ShapeHandle leading, LeadingShape(c, inputs));
  CARLS_ASSIGN_OR_RETURN(const Reduction reduction, ReductionAttr(c));
  c->set_output(0, reduction == Reduction::kNone ? leading : c->Scalar());
  c->set_output(1, leading);
  return absl::OkStatus();
}

// The first outputs are shaped as these inputs, and later ones are scalars.
template <int... kInputs>
absl::Status ShapedAsInputs(InferenceContext* c) {
  int output = 0;
  for (int input : {kInputs...}) c->set_output(output++, c->input(input));
  while (output < c->num_outputs()) c->set_output(output++, c->Scalar());
  return absl::OkStatus();
}

// How many entries at the end of each list of positives are not. See Positives.
inline absl::StatusOr<size_t> HardestAttr(tf::OpKernelConstruction* context) {
  int64_t hardest;
  CARLS_RETURN_IF_ERROR(context->GetAttr("hardest", &hardest));
  CARLS_RETURN_IF_ERROR(CheckRange("hardest", hardest, 0, kMaxCount));
  return hardest;
}

// The attributes that choose an objective and its reduction.
struct LossAttrs {
  static absl::StatusOr<LossAttrs> Read(tf::OpKernelConstruction* context) {
    LossAttrs attrs;
    CARLS_ASSIGN_OR_RETURN(attrs.reduction, ReductionAttr(context));
    std::string kind;
    CARLS_RETURN_IF_ERROR(context->GetAttr("objective", &kind));
    if (kind == "sigmoid") attrs.objective.kind = Objective::Kind::kSigmoid;
    CARLS_RETURN_IF_ERROR(context->GetAttr("has_offset", &attrs.has_offset));
    CARLS_RETURN_IF_ERROR(
        context->GetAttr("correct", &attrs.objective.correct));
    CARLS_RETURN_IF_ERROR(
        context->GetAttr("divide_labels", &attrs.objective.divide_labels));
    CARLS_ASSIGN_OR_RETURN(attrs.hardest, HardestAttr(context));
    if (attrs.hardest > 0 && kind == "sigmoid")
      return Invalid("hardest is ", attrs.hardest,
                     ", but the sigmoid loss takes none.");
    return attrs;
  }

  absl::StatusOr<Objective> WithOffset(const Tensors& call, int index) const {
    Objective result = objective;
    if (!has_offset) return result;
    CARLS_ASSIGN_OR_RETURN(result.offset,
                           call.ReadScalar<float>(index, "offset"));
    CARLS_RETURN_IF_ERROR(Check(result));
    return result;
  }

  Objective objective;
  bool has_offset;
  Reduction reduction;
  size_t hardest;
};

// Their part of an op's definition.
#define CARLS_LOSS_ATTRS                          \
  Attr("objective: {'softmax', 'sigmoid'}")       \
      .Attr("reduction: {'mean', 'sum', 'none'}") \
      .Attr("has_offset: bool = false")           \
      .Attr("correct: bool = true")               \
      .Attr("divide_labels: bool = false")        \
      .Attr("hardest: int = 0")

}  // namespace carls
