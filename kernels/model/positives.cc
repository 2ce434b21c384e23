#include "kernels/model/positives.h"

#include "absl/container/flat_hash_set.h"

namespace carls {

Positives::Positives(KeyLists lists, Key padding, size_t hardest)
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
      const bool repeated = end - begin <= kShortList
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

}  // namespace carls
