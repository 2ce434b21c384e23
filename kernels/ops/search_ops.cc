// Ops that search a table, and sample from its scores.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/base/memory.h"
#include "kernels/base/status.h"
#include "kernels/model/keys.h"
#include "kernels/model/search_request.h"
#include "kernels/ops/filter_inputs.h"
#include "kernels/ops/table_op.h"
#include "kernels/ops/tensors.h"
#include "kernels/store/calls.h"
#include "tensorflow/core/framework/common_shape_fns.h"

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

// "own" is the similarity that the table has when the op runs.
constexpr char kSimilarityAttr[] = "similarity: {'dot', 'cosine', 'own'}";

absl::StatusOr<std::optional<bool>> SearchCosine(
    tf::OpKernelConstruction* context) {
  std::string name;
  CARLS_RETURN_IF_ERROR(context->GetAttr("similarity", &name));
  return name == "own" ? std::nullopt : std::optional(name == "cosine");
}

// `filters` has two tensors for each of `filter_names`: keys or tags, and their
// row splits. The names are those of SearchRequest's fields. A shard sets
// `sharded` to 1.
REGISTER_OP("CarlsSearch")
    .Input("table: resource")
    .Input("inputs: float")
    .Input("k: int64")
    .Input("recall: float")
    .Input("filters: filter_types")
    .Output("keys: key_type")
    .Output("scores: float")
    .Output("ranks: sharded * double")
    .Attr("key_type: {string, int64}")
    .Attr(kSimilarityAttr)
    .Attr("popular: bool")
    .Attr("filter_types: list({string, int64}) >= 0")
    .Attr(
        "filter_names: list({'exclude', 'allow', 'deny', 'among', 'own', "
        "'with_tags', 'with_any_tag', 'without_tags'}) >= 0")
    .Attr("reads_own: bool = false")
    .Attr("sharded: int >= 0 = 0")
    .SetShapeFn(SetSearchShapes);

// Graphs that older releases saved hold this in its place. `exclude` and
// `allow` are read only if their attributes say so.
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
    .Attr(kSimilarityAttr)
    .Attr("has_exclude: bool")
    .SetShapeFn(SetSearchShapes);

enum class SearchKind { kSearch, kTopK, kSample };

template <SearchKind kKind>
class SearchOp : public LongTableOp {
 public:
  explicit SearchOp(tf::OpKernelConstruction* context) : LongTableOp(context) {
    OP_REQUIRES_VALUE(cosine_, context, SearchCosine(context));
    OP_REQUIRES_OK(context, kKind == SearchKind::kSearch
                                ? NameFilters(context)
                                : PlaceFilters(context));
  }

 private:
  static constexpr bool kSamples = kKind == SearchKind::kSample;

  absl::Status NameFilters(tf::OpKernelConstruction* context) {
    std::vector<std::string> names;
    CARLS_RETURN_IF_ERROR(context->GetAttr("filter_names", &names));
    CARLS_RETURN_IF_ERROR(CheckRange("The number of filters",
                                     context->num_inputs() - 4,
                                     2 * names.size(), 2 * names.size()));
    for (const std::string& name : names) {
      const int index = 4 + 2 * filters_.size();
      if (!filters_.emplace(name, index).second ||
          context->input_type(index + 1) != tf::DT_INT64)
        return Invalid("The filter ", name,
                       " must come once, with int64 splits.");
    }
    sharded_ = context->num_outputs() > 2;
    CARLS_RETURN_IF_ERROR(
        CheckRange("sharded", context->num_outputs() - 2, 0, 1));
    CARLS_RETURN_IF_ERROR(context->GetAttr("reads_own", &reads_own_));
    if (reads_own_ && filters_.count("own") == 0)
      return Invalid("reads_own needs the filter own.");
    return context->GetAttr("popular", &popular_);
  }

  absl::Status PlaceFilters(tf::OpKernelConstruction* context) {
    bool has_exclude, has_allow = false;
    CARLS_RETURN_IF_ERROR(context->GetAttr("has_exclude", &has_exclude));
    CARLS_RETURN_IF_ERROR(kSamples ? context->GetAttr("sharded", &sharded_)
                                   : context->GetAttr("has_allow", &has_allow));
    if (has_exclude) filters_["exclude"] = 3;
    if (has_allow) filters_["allow"] = 5;
    return absl::OkStatus();
  }

  absl::Status Run(const Call& call) const override {
    const absl::string_view count_name = kSamples ? "n" : "k";
    CARLS_ASSIGN_OR_RETURN(const RowsInput inputs, call.ReadRows(1, "inputs"));
    CARLS_ASSIGN_OR_RETURN(const int64_t k, call.ReadCount(2, count_name));
    SearchRequest request = {
        inputs.values, static_cast<size_t>(k), cosine_, {}, std::nullopt};
    request.popular = popular_;
    request.reads_own = reads_own_;
    if (kKind == SearchKind::kSearch) {
      CARLS_ASSIGN_OR_RETURN(request.recall,
                             call.ReadScalar<float>(3, "recall"));
    } else if (kSamples) {
      CARLS_ASSIGN_OR_RETURN(request.temperature,
                             call.ReadScalar<float>(5, "temperature"));
    }
    FilterInputs filters(call, inputs.leading, request);
    for (const auto& [name, index] : filters_)
      CARLS_RETURN_IF_ERROR(filters.Read(name, index));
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
    } else if (sharded_) {
      CARLS_ASSIGN_OR_RETURN(request.ranks,
                             call.Output<double>(2, inputs.leading, {k}));
    }
    if (sharded_) CARLS_RETURN_IF_ERROR(call.local().status());
    return call.Run(calls::Search{request, keys, scores});
  }

  std::optional<bool> cosine_;
  bool popular_ = false;
  bool reads_own_ = false;
  bool sharded_ = false;
  // The input of each filter that is given.
  std::map<std::string, int> filters_;
};
CARLS_REGISTER_KERNEL("CarlsSearch", SearchOp<SearchKind::kSearch>);
CARLS_REGISTER_KERNEL("CarlsTopK", SearchOp<SearchKind::kTopK>);
CARLS_REGISTER_KERNEL("CarlsSample", SearchOp<SearchKind::kSample>);

// A score for each of `keys`, in their shape.
REGISTER_OP("CarlsScore")
    .Input("table: resource")
    .Input("inputs: float")
    .Input("keys: key_type")
    .Input("splits: int64")
    .Output("scores: float")
    .Attr("key_type: {string, int64}")
    .Attr(kSimilarityAttr)
    .SetShapeFn([](InferenceContext* c) {
      c->set_output(0, c->input(2));
      return absl::OkStatus();
    });

class ScoreOp : public TableOp {
 public:
  explicit ScoreOp(tf::OpKernelConstruction* context) : TableOp(context) {
    OP_REQUIRES_VALUE(cosine_, context, SearchCosine(context));
  }

 private:
  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const RowsInput inputs, call.ReadRows(1, "inputs"));
    CARLS_ASSIGN_OR_RETURN(const KeyListViews keys,
                           call.ReadKeyLists(2, "keys", inputs.leading));
    CARLS_ASSIGN_OR_RETURN(const auto scores,
                           call.Output<float>(0, call.input(2).shape()));
    return call.Run(calls::Score{inputs.values, keys.lists(), cosine_, scores});
  }

  std::optional<bool> cosine_;
};
CARLS_REGISTER_KERNEL("CarlsScore", ScoreOp);

// Both outputs have n entries. See calls::MostCommon.
REGISTER_OP("CarlsMostCommon")
    .Input("table: resource")
    .Input("n: int64")
    .Output("keys: key_type")
    .Output("counts: int64")
    .Attr("key_type: {string, int64}")
    .SetShapeFn(VectorOutputs);

class MostCommonOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const int64_t n, call.ReadCount(1, "n"));
    CARLS_ASSIGN_OR_RETURN(const KeyOutput keys, call.OutputKeys(0, {}, {n}));
    CARLS_ASSIGN_OR_RETURN(const auto counts, call.Output<int64_t>(1, {}, {n}));
    return call.Run(calls::MostCommon{counts.size(), keys, counts});
  }
};
CARLS_REGISTER_KERNEL("CarlsMostCommon", MostCommonOp);

REGISTER_OP("CarlsBuildIndex")
    .Input("table: resource")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class BuildIndexOp : public LongTableOp {
  using LongTableOp::LongTableOp;

  absl::Status Run(const Call& call) const override {
    return call.Run(calls::BuildIndex{});
  }
};
CARLS_REGISTER_KERNEL("CarlsBuildIndex", BuildIndexOp);

}  // namespace
}  // namespace carls
