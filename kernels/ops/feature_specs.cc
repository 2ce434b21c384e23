#include "kernels/ops/feature_specs.h"

#include <algorithm>

namespace carls {

FeatureSpecs::FeatureSpecs(const tf::NodeDef& op, int table_count) {
  const auto names = Attr<std::vector<std::string>>(op, "names");
  if (names.empty()) Refuse("There must be a feature.");
  const auto combiners = ListAttr<std::string>(op, "combiners", names.size());
  const auto prefixes = ListAttr<std::string>(op, "prefixes", names.size());
  const auto tables = ListAttr<int>(op, "feature_tables", names.size());
  const auto columns = ListAttr<int>(op, "column_counts", names.size());
  const auto weighted = ListAttr<int>(op, "weighted_columns", names.size());
  const auto ragged = Attr<std::vector<bool>>(op, "ragged");
  int key_count = 0, ragged_count = 0;
  for (size_t f = 0; f < names.size(); ++f) {
    CheckRange("A feature's table", tables[f], 0, table_count - 1);
    CheckRange("A feature's number of columns", columns[f], 1,
               ragged.size() - key_count);
    CheckRange("A feature's weighted column", weighted[f], -1, columns[f] - 1);
    all.push_back({names[f],
                   tables[f],
                   CombinerOf(combiners[f]),
                   prefixes[f],
                   {},
                   static_cast<size_t>(std::max(weighted[f], 0)),
                   weighted[f] < 0 ? -1 : weighted_count++});
    for (int c = 0; c < columns[f]; ++c, ++key_count)
      all.back().columns.push_back(
          {key_count, ragged[key_count] ? ragged_count++ : -1});
  }
  CheckRange("weighted_count", Attr<int>(op, "weighted_count"), weighted_count,
             weighted_count);
}

CheckedFeature FeatureSpecs::Read(const Tensors& call, size_t feature) const {
  const FeatureSpec& spec = all[feature];
  FeatureArrays arrays = {
      spec.name, {}, spec.combiner, {}, spec.weighted_column, spec.prefix};
  for (const auto [keys, splits] : spec.columns) {
    KeyArray& column =
        arrays.columns.emplace_back(call.KeyArrayOf(Input("keys", keys)));
    if (splits < 0) continue;
    column.splits = call.Values<int64_t>(Input("splits", splits));
    if (!column.is_ragged()) Refuse(spec.name, " has no row splits.");
  }
  if (spec.weights >= 0)
    arrays.weights = call.ArrayOf(Input("weights", spec.weights));
  return call.arguments().ReadFeature(arrays);
}

}  // namespace carls
