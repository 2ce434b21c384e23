// Ops that search a table, and sample from its scores.

#include "kernels/ops/table_op.h"

namespace carls {
namespace {

// "own" is the similarity that the table has when the op runs.
constexpr char kSimilarityAttr[] = "similarity: {'dot', 'cosine', 'own'}";

auto SearchShapes() {
  const ShapeRule best = Joined(LeadingOf(1), SizedBy(2));
  return Shapes(best, best, AnyShape);
}

std::optional<bool> CosineUnlessOwn(const tf::NodeDef& op) {
  if (Attr(op, "similarity") == "own") return std::nullopt;
  return CosineAttr(op);
}

struct SearchingOp : LongTableOp {
  using LongTableOp::LongTableOp;
  const std::optional<bool> cosine = CosineUnlessOwn(def());

  SearchArrays Start(const Call& call, absl::string_view k_name) const {
    return {call.ArrayOf(1), call.ReadScalar<int64_t>(2, k_name), cosine};
  }
  static void Finish(const Call& call, const SearchArrays& search) {
    if (search.is_shard) call.local();
    call.table().Search(search, call, call.threads());
  }
};

// `filters` has two tensors for each of `filter_names`: keys or tags, and their
// row splits. The names are those of kFilterKinds, and "own" for
// SearchRequest::own. A shard sets `sharded` to 1.
CARLS_TABLE_OP("CarlsSearch")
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
    .Attr("filter_names: list(string) >= 0")
    .Attr("reads_own: bool = false")
    .Attr("sharded: int >= 0 = 0")
    .SetShapeFn(SearchShapes());

struct SearchOp : SearchingOp {
  static constexpr int kFirstFilter = 4;
  const std::vector<std::string> names =
      Attr<std::vector<std::string>>(def(), "filter_names");
  const bool popular = Attr<bool>(def(), "popular");
  const bool reads_own = Attr<bool>(def(), "reads_own");

  explicit SearchOp(tf::OpKernelConstruction* context) : SearchingOp(context) {
    Raise(CheckRange("sharded", num_outputs() - 2, 0, 1));
    Raise(CheckRange("The number of filters", num_inputs() - kFirstFilter,
                     2 * names.size(), 2 * names.size()));
    for (size_t f = 0; f < names.size(); ++f) {
      if (input_type(kFirstFilter + 2 * f + 1) != tf::DT_INT64)
        Refuse("The filter ", names[f], " must come with int64 splits.");
    }
  }

  void Run(const Call& call) const override {
    SearchArrays search = Start(call, "k");
    search.recall = call.ReadScalar<float>(3, "recall");
    search.popular = popular;
    search.reads_own = reads_own;
    search.is_shard = call.output_count() > 2;
    for (size_t f = 0; f < names.size(); ++f) {
      const KeyArray lists = call.ListsOf(kFirstFilter + 2 * f);
      if (names[f] == "own") search.own = lists;
      if (names[f] != "own") search.filters.emplace_back(names[f], lists);
    }
    Finish(call, search);
  }
};
CARLS_REGISTER_KERNEL(CarlsSearch, SearchOp);

// Graphs that older releases saved hold this in its place. `exclude` and
// `allow` are read only if their attributes say so.
CARLS_TABLE_OP("CarlsTopK")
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
    .SetShapeFn(SearchShapes());

CARLS_KERNEL(CarlsTopK, SearchingOp) {
  SearchArrays search = Start(call, "k");
  if (Attr<bool>(def(), "has_exclude"))
    search.filters.emplace_back("exclude", call.ListsOf(3));
  if (Attr<bool>(def(), "has_allow"))
    search.filters.emplace_back("allow", call.KeyArrayOf(5));
  Finish(call, search);
}

// The last two outputs are empty without `sharded`. See SearchRequest.
CARLS_TABLE_OP("CarlsSample")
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
    .SetShapeFn(SearchShapes());

CARLS_KERNEL(CarlsSample, SearchingOp) {
  SearchArrays search = Start(call, "n");
  search.temperature = call.ReadScalar<float>(5, "temperature");
  search.is_shard = Attr<bool>(def(), "sharded");
  if (Attr<bool>(def(), "has_exclude"))
    search.filters.emplace_back("exclude", call.ListsOf(3));
  Finish(call, search);
  if (search.is_shard) return;
  call.Output<double>(2, {0, search.k});
  call.Output<double>(3, {0});
}

// A score for each of `keys`, in their shape.
CARLS_TABLE_OP("CarlsScore")
    .Input("inputs: float")
    .Input("keys: key_type")
    .Input("splits: int64")
    .Output("scores: float")
    .Attr("key_type: {string, int64}")
    .Attr(kSimilarityAttr)
    .SetShapeFn(Shapes(AsInput(2)));

CARLS_KERNEL(CarlsScore, TableOp) {
  call.table().Score(call.ArrayOf(1), call.ListsOf(2), CosineUnlessOwn(def()),
                     call, call.threads());
}

// Both outputs have n entries. See calls::MostCommon.
CARLS_TABLE_OP("CarlsMostCommon")
    .Input("n: int64")
    .Output("keys: key_type")
    .Output("counts: int64")
    .Attr("key_type: {string, int64}")
    .SetShapeFn(Shapes(kVector));

CARLS_KERNEL(CarlsMostCommon, TableOp) {
  call.table().MostCommon(call.ReadScalar<int64_t>(1, "n"), call,
                          call.threads());
}

CARLS_TABLE_OP("CarlsBuildIndex")
    .Attr(absl::StrCat(kSimilarityAttr, " = 'dot'"))
    .SetShapeFn(Shapes());

CARLS_KERNEL(CarlsBuildIndex, SearchingOp) {
  call.Run(calls::BuildIndex{cosine});
}

}  // namespace
}  // namespace carls
