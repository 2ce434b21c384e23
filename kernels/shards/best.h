#pragma once

#include "kernels/base/threads.h"
#include "kernels/model/options.h"

namespace carls {

// Merges the shards' results of a search. `keys` and `ranks` hold, shard after
// shard, `k` entries for each query, best first. Writes the places of each
// query's best `k`: the highest ranks, of equals the smaller key, padding last.
void MergeBest(const TableOptions& options, Keys keys,
               absl::Span<const double> ranks, size_t k,
               absl::Span<int64_t> places, const Threads& threads);

}  // namespace carls
