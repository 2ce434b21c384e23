// Draws negatives and works out their expected counts c. The rule that every
// sampler keeps: for any f, the mean of Σ f(row) / c over a draw equals Σ
// f(row) over the rows that it could have drawn.
#ifndef CARLS_KERNELS_TABLE_SAMPLER_H_
#define CARLS_KERNELS_TABLE_SAMPLER_H_

#include <algorithm>
#include <cmath>
#include <memory>
#include <vector>

#include "absl/types/span.h"
#include "kernels/table/frequency_tree.h"
#include "kernels/table/memory.h"
#include "kernels/table/options.h"
#include "kernels/table/positives.h"
#include "kernels/table/random.h"
#include "kernels/table/threads.h"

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

struct DrawRequest {
  // The shape of its Draw.
  size_t Lists(const Positives& positives) const {
    return sampler.shared ? 1 : positives.examples();
  }
  size_t Width(const Positives& positives) const {
    return num_samples - (sampler.shared ? positives.most : 0);
  }

  // One shared negative is the same with replacement as without, and with it
  // the counts are exact.
  bool IsUnique(const Positives& positives) const {
    return sampler.unique && !(sampler.shared && Width(positives) == 1);
  }

  // How many negatives a list has, if the table has enough.
  size_t Wanted(const Positives& positives, size_t list) const {
    if (sampler.shared) return Width(positives);
    const size_t own = positives.count(list);
    return own == 0 && !fill_masked ? 0 : num_samples - own;
  }
  // Labels a list's random numbers, so that an unmasked example's do not depend
  // on the masked ones around it.
  uint64_t StreamOf(const Positives& positives, size_t list) const {
    if (sampler.shared) return 0;
    const auto& unmasked = positives.unmasked;
    return positives.count(list) == 0
               ? ~list
               : std::lower_bound(unmasked.begin(), unmasked.end(), list) -
                     unmasked.begin();
  }
  // The numbers of the positives that a list serves, from first to past the
  // last.
  std::pair<size_t, size_t> PositivesOf(const Positives& positives,
                                        size_t list) const {
    if (sampler.shared) return {0, positives.keys.size()};
    return {positives.starts[list], positives.starts[list + 1]};
  }

  Sampler sampler;
  // Positives and negatives together: at least Positives::most.
  size_t num_samples;
  // Whether examples without positives get negatives of their own.
  bool fill_masked;
  // Draws from a stream of its own, which leaves training as it would have
  // been, and reads unknown positives as the initializer's mean.
  bool inference = false;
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

#endif  // CARLS_KERNELS_TABLE_SAMPLER_H_
