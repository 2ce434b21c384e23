// How an op's attributes and inputs describe features.
#pragma once

#include <vector>

#include "kernels/ops/tensors.h"

namespace carls {

// For each feature: its name for errors, the number of its table, its combiner
// or "", its prefix or "", how many columns it takes from `keys`, and which of
// those its weights go with, or -1. For each column: whether it is ragged.
inline const Specs kFeatureAttrs = {
    "names: list(string)",      "feature_tables: list(int)",
    "combiners: list(string)",  "prefixes: list(string)",
    "column_counts: list(int)", "weighted_columns: list(int)",
    "ragged: list(bool)"};

// A ragged column is a vector, and takes the next of `splits`.
inline const Specs kFeatureInputs = {"keys: key_types",
                                     "splits: ragged_count * int64",
                                     "weights: weighted_count * float"};
inline const Specs kFeatureInputTypes = {"key_types: list({string, int64})",
                                         "ragged_count: int >= 0",
                                         "weighted_count: int >= 0"};

// What the attributes say of one feature. Its inputs are counted from the start
// of their lists, and -1 is none.
struct FeatureSpec {
  struct Places {
    int keys;
    int splits;
  };

  std::string name;
  int table;
  Combiner combiner;
  std::string prefix;
  std::vector<Places> columns;
  size_t weighted_column;
  int weights;
};

struct FeatureSpecs {
  // `tables` is how many the op has.
  FeatureSpecs(const tf::NodeDef& op, int tables);

  // `call` is on the feature's table.
  CheckedFeature Read(const Tensors& call, size_t feature) const;

  int weighted_count = 0;
  std::vector<FeatureSpec> all;
};

// An attribute that must have `size` entries.
template <class T>
std::vector<T> ListAttr(const tf::NodeDef& op, absl::string_view name,
                        size_t size) {
  auto list = Attr<std::vector<T>>(op, name);
  CheckRange(absl::StrCat("The length of ", name), list.size(), size, size);
  return list;
}

}  // namespace carls
