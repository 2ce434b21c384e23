#ifndef CARLS_KERNELS_TABLE_SOFTMAX_SAMPLE_H_
#define CARLS_KERNELS_TABLE_SOFTMAX_SAMPLE_H_

#include "absl/status/status.h"
#include "kernels/table/random.h"
#include "kernels/table/rows.h"
#include "kernels/table/store.h"

namespace carls {

// Store::Search with a temperature, for finite queries. Each logit gets Gumbel
// noise and the largest k are taken, which is an exact draw without
// replacement.
absl::Status SampleFromSoftmax(const Rows& rows, Key padding,
                               const SearchRequest& request, Random random,
                               KeySink keys,
                               absl::Span<float> log_probabilities,
                               const Threads& threads);

}  // namespace carls

#endif  // CARLS_KERNELS_TABLE_SOFTMAX_SAMPLE_H_
