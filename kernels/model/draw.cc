#include "kernels/model/draw.h"

namespace carls {

void CheckSlots(const Positives& positives, int64_t num_samples) {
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

}  // namespace carls
