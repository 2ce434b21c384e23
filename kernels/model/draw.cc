#include "kernels/model/draw.h"

namespace carls {

void CheckSlots(const Positives& positives, int64_t num_samples) {
  const auto too_many = [&](size_t own, absl::string_view hardest) {
    Refuse("An example of positive_keys has ", own, " distinct positives",
           hardest, ", but num_samples is ", num_samples,
           ". It counts positives and negatives together.");
  };
  // Also while the table has too few rows to fill them.
  for (size_t i = 0; i < positives.hard_counts.size(); ++i) {
    const size_t own = positives.count(i) - positives.hard_count(i);
    if (own + positives.hardest > static_cast<size_t>(num_samples))
      too_many(own, absl::StrCat(" and hardest is ", positives.hardest));
  }
  if (positives.most > static_cast<size_t>(num_samples))
    too_many(positives.most, "");
  const size_t slots = positives.examples() * num_samples;
  if (slots <= kMaxBatch) return;
  Fail(Code::kResourceExhausted, positives.examples(),
       " examples with num_samples ", num_samples, " have ", slots,
       " slots, but a batch may have ", kMaxBatch, ".");
}

}  // namespace carls
