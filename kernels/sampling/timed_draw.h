// A shard's part in a draw across shards.
//
// Think of each row as arriving at random times, at the rate of its weight. The
// first arrivals in a whole table are the earliest of each shard's first. So
// every shard offers a full draw with its times, and shards/choice.h takes the
// earliest: one round trip, and the distribution of a single table.
#pragma once

#include "kernels/base/random.h"
#include "kernels/model/draw.h"
#include "kernels/model/packed_arrays.h"
#include "kernels/model/positives.h"
#include "kernels/model/shard.h"
#include "kernels/rows/rows.h"
#include "kernels/sampling/sampler.h"

namespace carls {

struct TimedDrawHeader {
  int64_t rows;
};

// The keys are each list's candidates. The arrays are:
// - each candidate's time, and its weight;
// - for each list, the weight that it drew from, or for a unique sampler the
//   time of the next arrival, which is infinite if no row is left;
// - each positive's weight, or 0 if it belongs to another shard.
using TimedDraw = PackedArrays<TimedDrawHeader, double, double, double, double>;

// As DrawNegatives.
void DrawWithTimes(const DrawRequest& request, const Distribution& distribution,
                   const Positives& positives, const Rows& rows, Shard shard,
                   Random random, AllocateMemo allocate,
                   const Threads& threads);

}  // namespace carls
