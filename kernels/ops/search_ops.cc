// Ops that search a table, and sample from its scores.

#include <optional>

#include "absl/strings/str_cat.h"
#include "kernels/base/memory.h"
#include "kernels/base/status.h"
#include "kernels/model/keys.h"
#include "kernels/model/search_request.h"
#include "kernels/ops/table_op.h"
#include "kernels/ops/tensors.h"
#include "kernels/store/calls.h"

namespace carls {
namespace {

absl::Status SetSearchShapes(InferenceContext* c) {
  CARLS_ASSIGN_OR_RETURN(const ShapeHandle leading, LeadingShape(c, 1));
  CARLS_ASSIGN_OR_RETURN(const ShapeHandle shape, AppendCount(c, leading, 2));
  c->set_output(0, shape);
  c->set_output(1, shape);
  for (int i = 2; i < c->num_outputs(); ++i)
    c->set_output(i, c->UnknownShape());
  return absl::OkStatus();
}

// `exclude` and `allow` are read only if their attributes say so.
REGISTER_OP("CarlsTopK")
    .Input("table: resource")
    .Input("inputs: float")
    .Input("k: int64")
    .Input("exclude: key_type")
    .Input("exclude_splits: int64")
    .Input("allow: key_type")
    .Output("keys: key_type")
    .Output("scores: float")
    .Attr("key_type: {string, int64}")
    .Attr("similarity: {'dot', 'cosine'}")
    .Attr("has_exclude: bool")
    .Attr("has_allow: bool")
    .SetShapeFn(SetSearchShapes);

// The last two outputs are empty without `sharded`. See SearchRequest.
REGISTER_OP("CarlsSample")
    .Input("table: resource")
    .Input("inputs: float")
    .Input("n: int64")
    .Input("exclude: key_type")
    .Input("exclude_splits: int64")
    .Input("temperature: float")
    .Output("keys: key_type")
    .Output("log_probs: float")
    .Output("ranks: double")
    .Output("log_totals: double")
    .Attr("sharded: bool = false")
    .Attr("key_type: {string, int64}")
    .Attr("similarity: {'dot', 'cosine'}")
    .Attr("has_exclude: bool")
    .SetShapeFn(SetSearchShapes);

// The two differ in their last input.
template <bool kSamples>
class SearchOp : public LongTableOp {
 public:
  explicit SearchOp(tf::OpKernelConstruction* context) : LongTableOp(context) {
    OP_REQUIRES_VALUE(cosine_, context, CosineAttr(context));
    OP_REQUIRES_OK(context, context->GetAttr("has_exclude", &has_exclude_));
    OP_REQUIRES_OK(context, kSamples
                                ? context->GetAttr("sharded", &sharded_)
                                : context->GetAttr("has_allow", &has_allow_));
  }

 private:
  absl::Status Run(const Call& call) const override {
    const absl::string_view count_name = kSamples ? "n" : "k";
    CARLS_ASSIGN_OR_RETURN(const RowsInput inputs, call.ReadRows(1, "inputs"));
    CARLS_ASSIGN_OR_RETURN(const int64_t k, call.ReadCount(2, count_name));
    KeyListViews exclude;
    exclude.starts.resize(inputs.leading.num_elements() + 1);
    if (has_exclude_) {
      CARLS_ASSIGN_OR_RETURN(exclude,
                             call.ReadKeyLists(3, "exclude", inputs.leading));
    }
    SearchRequest request = {inputs.values, static_cast<size_t>(k), cosine_,
                             exclude.lists(), std::nullopt};
    if (kSamples) {
      CARLS_ASSIGN_OR_RETURN(request.temperature,
                             call.ReadScalar<float>(5, "temperature"));
    }
    Buffer<Key> allow;
    if (has_allow_) {
      if (call.input(5).dims() != 1) {
        return absl::InvalidArgumentError(absl::StrCat(
            "allow has shape ", call.input(5).shape().DebugString(),
            ", but must be one list of keys."));
      }
      CARLS_ASSIGN_OR_RETURN(allow, call.ReadKeys(5, "allow"));
      request.allow = allow;
    }
    CARLS_RETURN_IF_ERROR(
        CheckMemory((call.KeyBytes() + 4.0) * inputs.leading.num_elements() * k,
                    absl::StrCat("The result for ", count_name, " = ", k)));
    CARLS_ASSIGN_OR_RETURN(const KeyOutput keys,
                           call.OutputKeys(0, inputs.leading, {k}));
    CARLS_ASSIGN_OR_RETURN(const auto scores,
                           call.Output<float>(1, inputs.leading, {k}));
    if (kSamples) {
      const tf::TensorShape shape =
          sharded_ ? inputs.leading : tf::TensorShape({0});
      CARLS_ASSIGN_OR_RETURN(request.ranks, call.Output<double>(2, shape, {k}));
      CARLS_ASSIGN_OR_RETURN(request.log_totals, call.Output<double>(3, shape));
      if (sharded_) CARLS_RETURN_IF_ERROR(call.local().status());
    }
    return call.Run(calls::Search{request, keys, scores});
  }

  bool cosine_;
  bool has_exclude_;
  bool has_allow_ = false;
  bool sharded_ = false;
};
CARLS_REGISTER_KERNEL("CarlsTopK", SearchOp<false>);
CARLS_REGISTER_KERNEL("CarlsSample", SearchOp<true>);

}  // namespace
}  // namespace carls
