#include "kernels/shards/fetched_loss.h"

namespace carls {

void LossOfFetchedRows(Sample sample, const Positives& positives, size_t dim,
                       absl::Span<const float> listed_rows,
                       absl::Span<const float> negative_rows,
                       const LossCall& call, const Threads& threads) {
  if (listed_rows.size() != call.examples.positives.keys.size() * dim ||
      negative_rows.size() != sample.negatives.size() * dim ||
      !call.request.sampler.shared)
    Refuse("The rows do not come from this draw.");
  sample.values =
      Buffer<float>(positives.keys.size() * dim + negative_rows.size());
  float* next = sample.values.data();
  for (size_t source : positives.sources)
    next = std::copy_n(&listed_rows[source * dim], dim, next);
  std::copy(negative_rows.begin(), negative_rows.end(), next);
  LossOfSample(sample, positives, dim, {}, call, threads);
}

}  // namespace carls
