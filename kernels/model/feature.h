// What a model asks to have looked up, and the lists of keys that this makes.
#pragma once

#include "kernels/model/options.h"

namespace carls {

// With kNone, each key is a bag by itself.
enum class Combiner { kNone, kSum, kMean, kSqrtn };

// One input: lists of keys, of the table's type or of the other.
struct Column {
  size_t size() const { return integers.size() + strings.size(); }
  size_t StartOf(size_t list) const {
    return splits.empty() ? list * width : splits[list];
  }
  Key operator[](size_t i) const {
    return type == KeyType::kInt64 ? Int64Key(integers[i]) : strings[i];
  }

  KeyType type = KeyType::kString;
  absl::Span<const int64_t> integers;
  absl::Span<const Key> strings;
  // Row splits, or else every list has `width` keys.
  absl::Span<const int64_t> splits;
  size_t width = 0;
};

struct Feature {
  bool MakesKeys() const { return !prefix.empty() || columns.size() > 1; }

  size_t bag_count = 0;
  // Each has a list for each bag. Several are crossed. Unless it MakesKeys, the
  // one has the table's type.
  std::vector<Column> columns;
  absl::string_view prefix;
  Combiner combiner = Combiner::kSum;
  // If there are any, one for each key of columns[weighted_column].
  std::optional<absl::Span<const float>> weights;
  size_t weighted_column = 0;
};

// The bags of one table's features, one feature after the other. A bag's result
// is its factor times the weighted sum of its keys' rows. It refers to the
// features' keys.
class Bags {
 public:
  // Leaves padding out, unless `keep_padding`.
  static Bags Of(absl::Span<const Feature> features,
                 const TableOptions& options, bool keep_padding = false);

  KeyLists lists() const { return {keys_.first(starts_.back()), starts_}; }
  absl::Span<const float> factors() const { return factors_; }
  // For each key, unless no feature has weights: its weight, and where its
  // feature's weights have it.
  absl::Span<const float> weights() const { return weights_; }
  absl::Span<const uint32_t> sources() const { return sources_; }

 private:
  // Whether the feature's keys serve as they lie. If so, it takes them.
  bool Adopt(const Feature& feature, Key padding, bool keep_padding);
  void AppendGiven(const Feature& feature, Key padding, bool keep_padding);
  void AppendMade(const Feature& feature, const TableOptions& options,
                  bool keep_padding);
  void AppendWeight(const Feature& feature, size_t source);
  void AppendFactors(const Feature& feature);
  void Keep(Key made, size_t place);

  bool weighted_ = false;
  // Unless they were adopted, they are in the buffer of the table's type.
  Keys keys_;
  Buffer<int64_t> integers_;
  Buffer<Key> strings_;
  std::vector<int64_t> starts_ = {0};
  std::vector<float> factors_;
  std::vector<float> weights_;
  std::vector<uint32_t> sources_;
  // The bytes of the keys that were made, and what is left of the last block.
  std::vector<Buffer<char>> blocks_;
  absl::Span<char> room_;
};

}  // namespace carls
