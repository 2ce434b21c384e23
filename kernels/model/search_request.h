#ifndef CARLS_KERNELS_MODEL_SEARCH_REQUEST_H_
#define CARLS_KERNELS_MODEL_SEARCH_REQUEST_H_

#include <optional>

#include "absl/types/span.h"
#include "kernels/model/keys.h"

namespace carls {

struct SearchRequest {
  absl::Span<const float> queries;
  size_t k = 0;
  bool cosine = false;
  // A list for each query.
  KeyLists exclude;
  std::optional<Keys> allow;
  // With this, the keys are drawn from the softmax of their scores over it, and
  // get log probabilities for scores. There is then no `allow`.
  std::optional<float> temperature = std::nullopt;
  // For a shard of such a draw, which fills them: the noisy logit that ranks
  // each key drawn, and each query's log Σ exp(logit).
  absl::Span<double> ranks = {};
  absl::Span<double> log_totals = {};
};

}  // namespace carls

#endif  // CARLS_KERNELS_MODEL_SEARCH_REQUEST_H_
