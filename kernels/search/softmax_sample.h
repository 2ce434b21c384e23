#pragma once

#include "kernels/base/random.h"
#include "kernels/base/threads.h"
#include "kernels/model/keys.h"
#include "kernels/model/search_request.h"
#include "kernels/rows/instant.h"

namespace carls {

// calls::Search with a temperature, for finite queries. Each logit gets Gumbel
// noise and the largest k are taken, which is an exact draw without
// replacement. `excluded` has a row for each key of the request's `exclude`.
void SampleFromSoftmax(const Instant& rows, Key padding,
                       const SearchRequest& request,
                       absl::Span<const RowId> excluded, Random random,
                       const KeySink& keys, absl::Span<float> log_probabilities,
                       const Threads& threads);

}  // namespace carls
