// Ops that search a table, and sample from its scores.

#include "kernels/ops/table_op.h"

namespace carls {
namespace {

// "own" is the similarity that the table has when the op runs.
constexpr char kSimilarityOrOwn[] = "similarity: {'dot', 'cosine', 'own'}";
// It is read only if the attribute "has_exclude" says so.
const Specs kExclude = {"exclude: key_type", "exclude_splits: int64"};

const ShapeRule kBestShape = Joined(LeadingOf("inputs"), SizedBy(2));

std::optional<bool> CosineUnlessOwn(const Call& call) {
  const std::string similarity = call.Attr("similarity");
  if (similarity == "own") return std::nullopt;
  return similarity == "cosine";
}

SearchArrays StartSearch(const Call& call, Input k) {
  return {call.ArrayOf("inputs"), call.ReadScalar<int64_t>(k),
          CosineUnlessOwn(call)};
}

void RunSearch(const Call& call, const SearchArrays& search) {
  if (search.is_shard) call.local();
  call.table().Search(search, call, call.threads());
}

// `filters` has two tensors for each of `filter_names`: keys or tags, and their
// row splits. The names are those of kFilterKinds, and "own" for
// SearchRequest::own. A shard sets `sharded` to 1.
CARLS_OP(CarlsSearch, LongTableOp,
         Inputs(kTable, "inputs: float", "k: int64", "recall: float",
                "filters: filter_types",
                "loss_temperature: temperatures * float"),
         Outputs(kKeys, "scores: float", "ranks: sharded * double"),
         Attrs(kKeyType, kSimilarityOrOwn, "popular: bool",
               "filter_types: list({string, int64}) >= 0",
               "filter_names: list(string) >= 0", "reads_own: bool = false",
               "sharded: int >= 0 = 0", "temperatures: int >= 0 = 0"),
         Shapes(kBestShape, kBestShape, AnyShape)) {
  const auto names = call.Attr<std::vector<std::string>>("filter_names");
  CheckRange("The number of filters", call.list("filters").size(),
             2 * names.size(), 2 * names.size());
  CheckRange("sharded", call.output_count() - 2, 0, 1);
  SearchArrays search = StartSearch(call, "k");
  search.recall = call.ReadScalar("recall");
  search.popular = call.Attr<bool>("popular");
  if (call.list("loss_temperature").size() > 0)
    search.loss_temperature = call.ReadScalar("loss_temperature");
  search.reads_own = call.Attr<bool>("reads_own");
  search.is_shard = call.output_count() > 2;
  for (size_t f = 0; f < names.size(); ++f) {
    const KeyArray lists =
        call.ListsOf({"filters", 2 * f}, {"filters", 2 * f + 1});
    if (names[f] == "own") search.own = lists;
    if (names[f] != "own") search.filters.emplace_back(names[f], lists);
  }
  RunSearch(call, search);
}

// Graphs that older releases saved hold this in its place. `allow` is read only
// with `has_allow`.
CARLS_OP(CarlsTopK, LongTableOp,
         Inputs(kTable, "inputs: float", "k: int64", kExclude,
                "allow: key_type"),
         Outputs(kKeys, "scores: float"),
         Attrs(kKeyType, kSimilarity, "has_exclude: bool", "has_allow: bool"),
         Shapes(kBestShape)) {
  SearchArrays search = StartSearch(call, "k");
  if (call.Attr<bool>("has_exclude"))
    search.filters.emplace_back("exclude",
                                call.ListsOf("exclude", "exclude_splits"));
  if (call.Attr<bool>("has_allow"))
    search.filters.emplace_back("allow", call.KeyArrayOf("allow"));
  RunSearch(call, search);
}

// The last two outputs are empty without `sharded`. See SearchRequest.
CARLS_OP(CarlsSample, LongTableOp,
         Inputs(kTable, "inputs: float", "n: int64", kExclude,
                "temperature: float"),
         Outputs(kKeys, "log_probs: float", "ranks: double",
                 "log_totals: double"),
         Attrs("sharded: bool = false", kKeyType, kSimilarityOrOwn,
               "has_exclude: bool"),
         Shapes(kBestShape, kBestShape, AnyShape)) {
  SearchArrays search = StartSearch(call, "n");
  search.temperature = call.ReadScalar("temperature");
  search.is_shard = call.Attr<bool>("sharded");
  if (call.Attr<bool>("has_exclude"))
    search.filters.emplace_back("exclude",
                                call.ListsOf("exclude", "exclude_splits"));
  RunSearch(call, search);
  if (search.is_shard) return;
  call.Output<double>(2, {0, search.k});
  call.Output<double>(3, {0});
}

// A score for each of `keys`, in their shape.
CARLS_OP(CarlsScore, TableOp,
         Inputs(kTable, "inputs: float", kKeys, "splits: int64"),
         Outputs("scores: float"), Attrs(kKeyType, kSimilarityOrOwn),
         Shapes(AsInput("keys"))) {
  call.table().Score(call.ArrayOf("inputs"), call.ListsOf("keys", "splits"),
                     CosineUnlessOwn(call), call, call.threads());
}

// Both outputs have n entries. See calls::MostCommon.
CARLS_OP(CarlsMostCommon, TableOp, Inputs(kTable, "n: int64"),
         Outputs(kKeys, "counts: int64"), Attrs(kKeyType), Shapes(kVector)) {
  call.table().MostCommon(call.ReadScalar<int64_t>("n"), call, call.threads());
}

CARLS_OP(CarlsBuildIndex, LongTableOp, Inputs(kTable),
         Attrs(absl::StrCat(kSimilarityOrOwn, " = 'dot'"))) {
  call.Run(calls::BuildIndex{CosineUnlessOwn(call)});
}

}  // namespace
}  // namespace carls
