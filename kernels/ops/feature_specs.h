// How an op's attributes and inputs describe features.
#pragma once

#include <vector>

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

// A ragged column is a vector, and takes the next of `splits`.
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
  size_t weighted_column;
  int weights;
};

struct FeatureSpecs {
  // `tables` is how many the op has.
  FeatureSpecs(const tf::NodeDef& op, int tables);

  // CARLS_FEATURE_INPUTS start at `first`. `call` is on the feature's table.
  CheckedFeature Read(const Tensors& call, size_t feature, int first) const;

  // The inputs that CARLS_FEATURE_INPUTS must be, of each list.
  int key_count = 0;
  int ragged_count = 0;
  int weighted_count = 0;
  std::vector<FeatureSpec> all;
};

// An attribute that must have `size` entries.
template <class T>
std::vector<T> ListAttr(const tf::NodeDef& op, absl::string_view name,
                        size_t size) {
  auto list = Attr<std::vector<T>>(op, name);
  Raise(CheckRange(absl::StrCat("The length of ", name), list.size(), size,
                   size));
  return list;
}

}  // namespace carls
