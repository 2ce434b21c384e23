#include "kernels/ops/feature_inputs.h"

#include <algorithm>

#include "kernels/base/limits.h"
#include "kernels/base/status.h"

namespace carls {
namespace {

absl::StatusOr<Combiner> CombinerOf(absl::string_view name) {
  constexpr absl::string_view kNames[] = {"", "sum", "mean", "sqrtn"};
  const auto found = std::find(std::begin(kNames), std::end(kNames), name);
  if (found == std::end(kNames))
    return Invalid("combiner is \"", name,
                   "\", but must be sum, mean or sqrtn.");
  return static_cast<Combiner>(found - kNames);
}

// Sets the column's lists, and returns their arrangement.
absl::StatusOr<tf::TensorShape> DivideColumn(const FeatureSpec& spec,
                                             tf::TensorShape shape,
                                             const tf::Tensor* splits,
                                             Column& column) {
  const bool crossed = spec.columns.size() > 1;
  if (splits != nullptr) {
    column.splits = Values<int64_t>(*splits);
    if (!AreRowSplits(column.splits, column.size()))
      return Invalid("The row splits of ", spec.name, " must rise from 0 to ",
                     column.size(), ".");
    return tf::TensorShape({splits->NumElements() - 1});
  }
  column.width = 1;
  if (crossed ? shape.dims() == 1 : spec.combiner == Combiner::kNone)
    return shape;
  if (crossed ? shape.dims() != 2 : shape.dims() < 2) {
    return Invalid(spec.name, " has keys of shape ", shape.DebugString(),
                   ", but ",
                   crossed ? "a cross needs [batch] or [batch, keys]."
                           : "a combiner needs [batch, ..., keys], or it would "
                             "pool the whole batch.");
  }
  column.width = shape.dim_size(shape.dims() - 1);
  tf::TensorShape leading;
  for (int axis = 0; axis + 1 < shape.dims(); ++axis)
    CARLS_RETURN_IF_ERROR(leading.AddDimWithStatus(shape.dim_size(axis)));
  return leading;
}

}  // namespace

absl::StatusOr<FeatureSpecs> FeatureSpecs::Read(tf::AttrSlice attributes,
                                                int table_count) {
  std::vector<std::string> names, combiners, prefixes;
  std::vector<int> tables, column_counts, weighted_columns;
  std::vector<bool> ragged;
  CARLS_RETURN_IF_ERROR(tf::GetNodeAttr(attributes, "names", &names));
  CARLS_RETURN_IF_ERROR(tf::GetNodeAttr(attributes, "combiners", &combiners));
  CARLS_RETURN_IF_ERROR(tf::GetNodeAttr(attributes, "prefixes", &prefixes));
  CARLS_RETURN_IF_ERROR(tf::GetNodeAttr(attributes, "feature_tables", &tables));
  CARLS_RETURN_IF_ERROR(
      tf::GetNodeAttr(attributes, "column_counts", &column_counts));
  CARLS_RETURN_IF_ERROR(
      tf::GetNodeAttr(attributes, "weighted_columns", &weighted_columns));
  CARLS_RETURN_IF_ERROR(tf::GetNodeAttr(attributes, "ragged", &ragged));
  const size_t count = std::max<size_t>(names.size(), 1);
  for (size_t size :
       {names.size(), combiners.size(), prefixes.size(), tables.size(),
        column_counts.size(), weighted_columns.size()})
    CARLS_RETURN_IF_ERROR(
        CheckRange("The length of a list of the features", size, count, count));

  FeatureSpecs specs;
  for (size_t f = 0; f < count; ++f) {
    CARLS_RETURN_IF_ERROR(
        CheckRange("A feature's table", tables[f], 0, table_count - 1));
    CARLS_RETURN_IF_ERROR(CheckRange("A feature's number of columns",
                                     column_counts[f], 1,
                                     ragged.size() - specs.key_count));
    CARLS_RETURN_IF_ERROR(CheckRange("A feature's weighted column",
                                     weighted_columns[f], -1,
                                     column_counts[f] - 1));
    CARLS_ASSIGN_OR_RETURN(const Combiner combiner, CombinerOf(combiners[f]));
    FeatureSpec spec = {names[f],
                        tables[f],
                        combiner,
                        prefixes[f],
                        {},
                        std::max(weighted_columns[f], 0),
                        weighted_columns[f] < 0 ? -1 : specs.weighted_count++};
    for (int c = 0; c < column_counts[f]; ++c, ++specs.key_count)
      spec.columns.push_back({specs.key_count, ragged[specs.key_count]
                                                   ? specs.ragged_count++
                                                   : -1});
    specs.all.push_back(std::move(spec));
  }
  return specs;
}

absl::StatusOr<FeatureSpecs> ReadInputSpecs(tf::AttrSlice attributes,
                                            int tables) {
  CARLS_ASSIGN_OR_RETURN(FeatureSpecs specs,
                         FeatureSpecs::Read(attributes, tables));
  tf::DataTypeVector key_types;
  int ragged, weighted;
  CARLS_RETURN_IF_ERROR(tf::GetNodeAttr(attributes, "key_types", &key_types));
  CARLS_RETURN_IF_ERROR(tf::GetNodeAttr(attributes, "ragged_count", &ragged));
  CARLS_RETURN_IF_ERROR(
      tf::GetNodeAttr(attributes, "weighted_count", &weighted));
  if (static_cast<int>(key_types.size()) == specs.key_count &&
      ragged == specs.ragged_count && weighted == specs.weighted_count)
    return specs;
  return Invalid("The features need ", specs.key_count, " tensors of keys, ",
                 specs.ragged_count, " of splits and ", specs.weighted_count,
                 " of weights, but have ", key_types.size(), ", ", ragged,
                 " and ", weighted, ".");
}

absl::StatusOr<FeatureInput> ReadFeature(const Tensors& call,
                                         const FeatureSpecs& specs,
                                         size_t number, int first) {
  const FeatureSpec& spec = specs.all[number];
  FeatureInput input;
  Feature& feature = input.feature;
  feature.prefix = spec.prefix;
  feature.combiner = spec.combiner;
  feature.weighted_column = spec.weighted_column;
  feature.columns.resize(spec.columns.size());
  for (size_t c = 0; c < spec.columns.size(); ++c) {
    const auto [keys, splits] = spec.columns[c];
    const tf::Tensor& tensor = call.input(first + keys);
    if (!feature.MakesKeys())
      CARLS_RETURN_IF_ERROR(call.CheckKeyType(tensor.dtype(), spec.name));
    Column& column = feature.columns[c];
    if (tensor.dtype() == tf::DT_INT64) {
      column.type = KeyType::kInt64;
      column.integers = Values<int64_t>(tensor);
    } else {
      CARLS_ASSIGN_OR_RETURN(input.strings.emplace_back(),
                             call.ReadStrings(first + keys, spec.name));
      column.strings = input.strings.back().span();
    }
    CARLS_ASSIGN_OR_RETURN(
        const tf::TensorShape leading,
        DivideColumn(spec, tensor.shape(),
                     splits < 0 ? nullptr
                                : &call.input(first + specs.key_count + splits),
                     column));
    if (c > 0 && leading != input.leading)
      return Invalid(spec.name, " crosses batches of ",
                     input.leading.num_elements(), " and ",
                     leading.num_elements(), " examples.");
    input.leading = leading;
  }
  feature.bag_count = input.leading.num_elements();
  CARLS_RETURN_IF_ERROR(
      CheckRange("The number of lists", feature.bag_count, 0, kMaxBatch));
  if (spec.weights < 0) return input;
  const tf::Tensor& weights =
      call.input(first + specs.key_count + specs.ragged_count + spec.weights);
  const tf::TensorShape& shape =
      call.input(first + spec.columns[spec.weighted_column].keys).shape();
  if (weights.shape() != shape)
    return Invalid("The weights of ", spec.name, " have shape ",
                   weights.shape().DebugString(), ", but its keys have ",
                   shape.DebugString(), ".");
  feature.weights = Values<float>(weights);
  return input;
}

}  // namespace carls
