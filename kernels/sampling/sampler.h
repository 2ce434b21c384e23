// Draws negatives and works out their expected counts c. The rule that every
// sampler keeps: for any f, the mean of Σ f(row) / c over a draw equals Σ
// f(row) over the rows that it could have drawn.
#pragma once

#include <cmath>

#include "kernels/base/random.h"
#include "kernels/model/draw.h"
#include "kernels/model/options.h"
#include "kernels/model/packed_arrays.h"
#include "kernels/model/positives.h"
#include "kernels/rows/rows.h"
#include "kernels/sampling/frequency_tree.h"

namespace carls {

// A weight for each stored row.
class Distribution {
 public:
  // `tree` is needed for Sampler::Distribution::kFrequency alone.
  Distribution(Sampler::Distribution kind, RowId size,
               std::shared_ptr<const FrequencyTree> tree);

  RowId size() const { return size_; }
  double total() const { return total_; }
  const FrequencyTree* tree() const { return tree_.get(); }  // Or null.

  // For kNoRow, what a new row would weigh.
  double Weight(RowId row) const;

  // Independent draws. Needs at least one row.
  void Draw(Random& random, absl::Span<RowId> out) const;

 private:
  Sampler::Distribution kind_;
  RowId size_;
  std::shared_ptr<const FrequencyTree> tree_;
  double total_;
};

// Gives a row's expected count from its weight.
struct Correction {
  enum class Kind {
    kNone,          // c = 1
    kProportional,  // c = weight · rate
    kClock,         // c = 1 - exp(-weight · rate)
  };

  float LogCount(double weight) const {
    if (kind == Kind::kNone) return 0;
    const double mean = weight * rate;
    return std::log(kind == Kind::kClock ? -std::expm1(-mean) : mean);
  }

  Kind kind = Kind::kNone;
  double rate = 0;
};

// Lists of `width` negatives: one for the batch, or one an example.
struct Draw {
  size_t width = 0;
  // A list that is short ends in kNoRow.
  Buffer<RowId> rows;
  // Log c, or 0 beside kNoRow.
  Buffer<float> log_counts;
  Buffer<float> positive_log_counts;
  std::vector<Correction> corrections;  // One for each list.
};

// `positive_rows` has the row, or kNoRow, of each of positives.keys.
Draw DrawNegatives(const DrawRequest& request, const Distribution& distribution,
                   const Positives& positives,
                   absl::Span<const RowId> positive_rows, Random random,
                   const Threads& threads);

// What follows is a shard's part in a draw across shards. Think of each row as
// arriving at random times, at the rate of its weight. The first arrivals in a
// whole table are the earliest of each shard's first. So every shard offers a
// full draw with its times, and shards/choice.h takes the earliest: one round
// trip, and the distribution of a single table.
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
