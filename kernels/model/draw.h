// What is asked of a draw of negatives, and what it gives.
#pragma once

#include <utility>

#include "kernels/model/options.h"
#include "kernels/model/positives.h"

namespace carls {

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

// Checks that the positives fit in the slots.
inline void CheckSlots(const Positives& positives, int64_t num_samples) {
  const size_t hardest = positives.hardest;
  size_t own = 0;
  for (size_t example : positives.unmasked)
    own =
        std::max(own, positives.count(example) - positives.hard_count(example));
  // The hardest take their slots also while the table has too few rows for
  // them.
  if (positives.examples() > 0 &&
      own + hardest > static_cast<size_t>(num_samples))
    Refuse("An example of positive_keys has ", own, " distinct positives",
           hardest > 0 ? absl::StrCat(" and hardest is ", hardest) : "",
           ", but num_samples is ", num_samples,
           ". It counts positives and negatives together.");
  const size_t slots = positives.examples() * num_samples;
  if (slots <= kMaxBatch) return;
  Fail(Code::kResourceExhausted, positives.examples(),
       " examples with num_samples ", num_samples, " have ", slots,
       " slots, but a batch may have ", kMaxBatch, ".");
}

// Which of Sample::keys and Sample::values a caller wants.
struct SampleContents {
  bool keys;
  bool values;
};

// A draw of negatives, with copies of the rows that the batch needs.
struct Sample {
  static constexpr int32_t kVoid = -1;

  int64_t table_size;
  // The distinct negatives, and their keys if asked for.
  std::vector<RowRef> negatives;
  OwnedKeys keys;
  // A row for each of Positives::keys, then one for each of `negatives`.
  Buffer<float> values;

  // As in Draw, but a slot is a place in `negatives`, or kVoid.
  size_t width;
  Buffer<int32_t> slots;
  Buffer<float> log_counts;
  Buffer<float> positive_log_counts;
  // Each positive's place in `negatives`, or kVoid.
  Buffer<int32_t> positive_places;
};

// Copies of all rows, for a loss that takes every one as a negative.
struct AllRows {
  std::vector<RowRef> refs;
  // A row for each of the keys that were asked for, then one for each of
  // `refs`.
  Buffer<float> values;
  // Each of those keys' place in `refs`, or kNoRow.
  Buffer<RowId> places;
};

}  // namespace carls
