// The only checks of keys, filters and shapes. Each Read refuses a bad array by
// its `name`, which is the argument's in Python. What it returns refers to the
// array's memory.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "kernels/base/memory.h"
#include "kernels/base/threads.h"
#include "kernels/model/assignment.h"
#include "kernels/model/feature.h"
#include "kernels/model/options.h"
#include "kernels/model/search_request.h"
#include "kernels/table/arrays.h"

namespace carls {

// See Assignment.
struct AssignmentArrays {
  KeyArray keys;
  Array<float> values;
  std::optional<Array<int64_t>> counts = {};
  std::optional<Array<float>> slots = {};
  int64_t first_slot = 0;
  bool biased = false;
};

// See Feature. A dense column has its lists along the last axis, but a crossed
// one may have rank 1 instead.
struct FeatureArrays {
  absl::string_view name;
  absl::InlinedVector<KeyArray, 2> columns;
  Combiner combiner;
  std::optional<Array<float>> weights = {};
  size_t weighted_column = 0;
  absl::string_view prefix = {};
};

// By their names in kFilterKinds.
using FilterArrays = std::vector<std::pair<absl::string_view, KeyArray>>;

// Each of these owns what the value inside it refers to.
struct CheckedLists {
  KeyLists lists() const { return {keys.span(), starts}; }

  ViewedKeys keys;
  std::vector<int64_t> starts;
};
struct CheckedAssignment {
  Assignment assignment;
  ViewedKeys keys;
};
struct CheckedFeature {
  Feature feature;
  Shape leading;  // That of its result, less the last axis.
  std::vector<Buffer<Key>> strings;
};
struct CheckedFilters {
  SearchFilters filters;
  std::vector<CheckedLists> lists;
};

// From a serialized DynamicEmbeddingConfig.
TableOptions NamedOptions(const std::string& name, const std::string& config);
// "" is none.
Combiner CombinerOf(absl::string_view name);

// Those of one call on a table with these options.
class Arguments {
 public:
  Arguments(const TableOptions& options, const Threads& threads)
      : options_(options), threads_(threads) {}

  void CheckKeyType(KeyType type, absl::string_view name) const;
  ViewedKeys ReadKeys(const KeyArray& keys, absl::string_view name) const;
  // Returns the shape of rows of the table's width, less their last axis.
  Shape ReadRows(const Array<float>& rows, absl::string_view name,
                 bool biased = false) const;
  // A list for each example of `leading`. Dense keys have that shape, with or
  // without one more axis.
  CheckedLists ReadLists(const KeyArray& keys, absl::string_view name,
                         const Shape& leading) const;
  // The same, or one list for all: a scalar, or of shape [1, n].
  CheckedLists ReadTags(const KeyArray& tags, const Shape& leading) const;
  // For queries in the shape `leading`. A draw has only `exclude`.
  CheckedFilters ReadFilters(const FilterArrays& given, const Shape& leading,
                             bool is_draw) const;
  CheckedAssignment ReadAssignment(const AssignmentArrays& given) const;
  CheckedFeature ReadFeature(const FeatureArrays& given) const;

 private:
  Buffer<Key> ReadStrings(const KeyArray& strings, absl::string_view name,
                          absl::string_view one) const;
  Buffer<Key> ReadTagNames(const KeyArray& tags, absl::string_view name) const;
  CheckedLists ReadFilter(const FilterKind& kind, const KeyArray& given,
                          const Shape& leading, bool is_draw) const;

  const TableOptions& options_;
  const Threads& threads_;
};

}  // namespace carls
