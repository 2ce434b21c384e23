// Reads features from an op's attributes and inputs.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/model/feature.h"
#include "kernels/ops/tensors.h"

namespace carls {

// For each feature: its name for errors, the number of its table, its combiner
// or "", its prefix or "", how many columns it takes from `keys`, and which of
// those its weights go with, or -1. For each column: whether it is ragged.
#define CARLS_FEATURE_ATTRS                \
  Attr("names: list(string)")              \
      .Attr("feature_tables: list(int)")   \
      .Attr("combiners: list(string)")     \
      .Attr("prefixes: list(string)")      \
      .Attr("column_counts: list(int)")    \
      .Attr("weighted_columns: list(int)") \
      .Attr("ragged: list(bool)")

// A ragged column is a vector, and takes the next of `splits`. A dense one has
// its lists along the last axis; a crossed one may have rank 1 instead.
#define CARLS_FEATURE_INPUTS                    \
  Input("keys: key_types")                      \
      .Input("splits: ragged_count * int64")    \
      .Input("weights: weighted_count * float") \
      .Attr("key_types: list({string, int64})") \
      .Attr("ragged_count: int >= 0")           \
      .Attr("weighted_count: int >= 0")

// What the attributes say of one feature. Its inputs are counted from the start
// of their lists, and -1 is none.
struct FeatureSpec {
  struct Input {
    int keys;
    int splits;
  };

  std::string name;
  int table;
  Combiner combiner;
  std::string prefix;
  std::vector<Input> columns;
  int weighted_column;
  int weights;
};

struct FeatureSpecs {
  // `tables` is how many the op has.
  static absl::StatusOr<FeatureSpecs> Read(tf::AttrSlice attributes,
                                           int tables);

  // The inputs that CARLS_FEATURE_INPUTS must be, of each list.
  int key_count = 0;
  int ragged_count = 0;
  int weighted_count = 0;
  std::vector<FeatureSpec> all;
};

// For an op with CARLS_FEATURE_INPUTS.
absl::StatusOr<FeatureSpecs> ReadInputSpecs(tf::AttrSlice attributes,
                                            int tables);

// A feature in one execution.
struct FeatureInput {
  Feature feature;
  // That of its result, less the last axis.
  tf::TensorShape leading;
  std::vector<Buffer<Key>> strings;
};

// CARLS_FEATURE_INPUTS start at `first`. `call` is on the feature's table.
absl::StatusOr<FeatureInput> ReadFeature(const Tensors& call,
                                         const FeatureSpecs& specs,
                                         size_t number, int first);

}  // namespace carls
