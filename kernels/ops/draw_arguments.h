// The arguments that the ops of a draw across shards have in common.
#pragma once

#include <vector>

#include "kernels/base/limits.h"
#include "kernels/base/status.h"
#include "kernels/model/draw.h"
#include "kernels/model/keys.h"
#include "kernels/model/positives.h"
#include "kernels/ops/tensors.h"
#include "kernels/shards/choice.h"

namespace carls {

// Two inputs in a row, as CarlsListPositives gives them: keys and their starts.
inline absl::StatusOr<KeyListViews> ReadLists(const Tensors& call, int index) {
  const int64_t starts = call.input(index + 1).NumElements();
  CARLS_RETURN_IF_ERROR(CheckRange("The size of starts", starts, 1, kMaxBatch));
  return call.ReadKeyLists(index, "positive_keys", {starts - 1});
}

inline absl::StatusOr<DrawRequest> DrawAttrs(
    tf::OpKernelConstruction* context) {
  DrawRequest request;
  CARLS_ASSIGN_OR_RETURN(request.sampler, SamplerAttr(context));
  CARLS_RETURN_IF_ERROR(context->GetAttr("fill_masked", &request.fill_masked));
  CARLS_RETURN_IF_ERROR(context->GetAttr("inference", &request.inference));
  return request;
}

// Three inputs in a row: those lists, and num_samples.
struct DrawInput {
  static absl::StatusOr<DrawInput> Read(const Tensors& call, int index,
                                        DrawRequest request,
                                        size_t hardest = 0) {
    CARLS_ASSIGN_OR_RETURN(KeyListViews lists, ReadLists(call, index));
    CARLS_ASSIGN_OR_RETURN(request.num_samples,
                           call.ReadCount(index + 2, "num_samples"));
    Positives positives(lists.lists(), call.options().padding_key, hardest);
    CARLS_RETURN_IF_ERROR(CheckSlots(positives, request.num_samples));
    return DrawInput{std::move(lists), std::move(positives), request};
  }

  // The inputs from `first` on are the shards' offers.
  absl::StatusOr<Sample> ChooseFrom(const Tensors& call, int first) const {
    std::vector<absl::string_view> offers;
    for (int i = first; i < call.input_count(); ++i)
      offers.push_back(call.ReadMemo(i));
    return Choose(offers, call.options().key_type, request, positives);
  }

  KeyListViews lists;
  Positives positives;
  DrawRequest request;
};

// Their part of an op's definition.
#define CARLS_DRAW_ARGUMENTS             \
  Input("keys: key_type")                \
      .Input("starts: int64")            \
      .Input("num_samples: int64")       \
      .Attr("key_type: {string, int64}") \
      .Attr("sampler: string")           \
      .Attr("fill_masked: bool")         \
      .Attr("inference: bool")

}  // namespace carls
