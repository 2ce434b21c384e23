#pragma once

#include <numeric>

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
  Positives(KeyLists lists, Key padding, size_t hardest = 0);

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

}  // namespace carls
