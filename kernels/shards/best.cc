#include "kernels/shards/best.h"

namespace carls {

void MergeBest(const TableOptions& options, Keys keys,
               absl::Span<const double> ranks, size_t k,
               absl::Span<int64_t> places, const Threads& threads) {
  const auto better = [&](size_t a, size_t b) {
    if (ranks[a] != ranks[b]) return ranks[a] > ranks[b];
    return keys[a] != options.padding_key &&
           (keys[b] == options.padding_key ||
            KeyLess(options.key_type, keys[a], keys[b]));
  };
  threads.For(places.size() / k, Grain(16 * k), [&](size_t begin, size_t end) {
    std::vector<size_t> heads(keys.size() / places.size());
    for (size_t query = begin; query < end; ++query) {
      for (size_t shard = 0; shard < heads.size(); ++shard)
        heads[shard] = shard * places.size() + query * k;
      for (int64_t& place : places.subspan(query * k, k))
        place = (*std::min_element(heads.begin(), heads.end(), better))++;
    }
  });
}

}  // namespace carls
