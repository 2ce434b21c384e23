// Draws negatives and works out their expected counts c. The rule that every
// sampler keeps: for any f, the mean of Σ f(row) / c over a draw equals Σ
// f(row) over the rows that it could have drawn.
#pragma once

#include <cmath>

#include "kernels/base/random.h"
#include "kernels/model/draw.h"
#include "kernels/model/options.h"
#include "kernels/model/positives.h"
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

}  // namespace carls
