// What a loss is computed on, and what it yields.
#pragma once

#include <numeric>

#include "absl/container/flat_hash_set.h"
#include "kernels/model/keys.h"

namespace carls {

// The distinct positives of each example, without padding, numbered through the
// batch. Refers to the lists that it was made from, and to their bytes.
//
// A list may end in the example's hardest negatives. They are numbered with the
// positives, since a draw treats both alike: they take slots, are read by their
// keys, and are not drawn again.
struct Positives {
  // The last `hardest` entries of each list are such negatives, or padding.
  Positives(KeyLists lists, Key padding, size_t hardest = 0)
      : lists(lists), padding(padding), hardest(hardest) {
    constexpr int64_t kShortList = 16;
    absl::flat_hash_set<Key> seen;
    starts.reserve(lists.size() + 1);
    starts.push_back(0);
    for (size_t example = 0; example < lists.size(); ++example) {
      const int64_t begin = lists.starts[example];
      const int64_t end = lists.starts[example + 1];
      const int64_t first_hard = end - hardest;
      int32_t hard = 0;
      seen.clear();
      for (int64_t i = begin; i < end; ++i) {
        const Key key = lists.keys[i];
        if (key == padding) continue;
        const auto own = keys.begin() + starts.back();
        if (i >= first_hard && own == keys.end()) break;  // It is masked.
        const bool repeated =
            end - begin <= kShortList
                ? std::find(own, keys.end(), key) != keys.end()
                : !seen.insert(key).second;
        if (repeated) continue;
        keys.push_back(key);
        sources.push_back(i);
        hard += i >= first_hard;
      }
      starts.push_back(keys.size());
      if (hardest > 0) hard_counts.push_back(hard);
      if (count(example) > 0) unmasked.push_back(example);
      most = std::max(most, count(example));
    }
  }

  size_t examples() const { return starts.size() - 1; }
  size_t count(size_t example) const {
    return starts[example + 1] - starts[example];
  }
  // The example's part of `all`, which has an entry for each of `keys`.
  template <class T>
  absl::Span<T> Of(size_t example, absl::Span<T> all) const {
    return all.subspan(starts[example], count(example));
  }

  // How many of those are hardest negatives.
  size_t hard_count(size_t example) const {
    return hard_counts.empty() ? 0 : hard_counts[example];
  }
  // Cuts an example's part into that of its true positives, and the rest.
  std::pair<absl::Span<float>, absl::Span<float>> Split(
      size_t example, absl::Span<float> part) const {
    const size_t own = part.size() - hard_count(example);
    return {part.first(own), part.subspan(own)};
  }
  size_t hard_total() const {
    return std::accumulate(hard_counts.begin(), hard_counts.end(), size_t{0});
  }

  KeyLists lists;
  Key padding;
  std::vector<Key> keys;
  // Example i has keys[starts[i]] up to keys[starts[i + 1]].
  std::vector<int32_t> starts;
  // For each of `keys`, its first place in the lists.
  std::vector<int32_t> sources;
  // The examples that have a positive.
  std::vector<int32_t> unmasked;
  // The largest count.
  size_t most = 0;
  size_t hardest;
  // Empty without `hardest`.
  std::vector<int32_t> hard_counts;
};

// A batch of examples: `inputs` is row-major, with a row for each.
struct Batch {
  const Positives* positives = nullptr;
  absl::Span<const float> inputs;
  // Whether the table's rows are scored as if they had norm 1.
  bool unit_rows = false;
  bool bias = false;  // As in Similarity.
};

// The losses of a batch's unmasked examples, and their derivatives by the
// inputs, the offset and each slot's score.
struct LossParts {
  absl::Span<float> losses;
  absl::Span<float> input_gradients;
  absl::Span<float> offset_gradients;
  absl::Span<float> positive_coefficients;
  // Row-major, `stride` to an example.
  absl::Span<float> negative_coefficients;
  size_t stride = 0;
  // A row for each column of the above if shared, else for each element.
  absl::Span<RowRef> negatives;
  // These two are empty but for PerExampleLoss with unit_rows: the positives'
  // rows, and what multiple of its own direction each negative's gradient
  // holds. With biases, the derivatives by those follow.
  absl::Span<float> positive_values = {};
  absl::Span<float> own_coefficients = {};
};

}  // namespace carls
