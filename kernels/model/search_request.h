#pragma once

#include <optional>

#include "absl/types/span.h"
#include "kernels/model/keys.h"

namespace carls {

struct SearchRequest {
  absl::Span<const float> queries;
  size_t k = 0;
  // Without it, the table's own similarity.
  std::optional<bool> cosine = false;
  // A list for each query.
  KeyLists exclude;
  std::optional<Keys> allow;
  // With this, the keys are drawn from the softmax of their scores over it, and
  // get log probabilities for scores. There is then no `allow`.
  std::optional<float> temperature = std::nullopt;
  // For a shard of such a draw, which fills them: the noisy logit that ranks
  // each key drawn, and each query's log Σ exp(logit). A shard of a search
  // fills the first with each key's score, or with its count where that
  // decides.
  absl::Span<double> ranks = {};
  absl::Span<double> log_totals = {};

  // The rest is not for a draw.
  float recall = 1;
  // Whether a query of zeros gets the most counted keys.
  bool popular = false;
  Keys deny = {};
  // Each has one list for all queries, or one for each. An empty tag is
  // padding. Any of no tags passes no row.
  std::optional<KeyLists> among = std::nullopt;
  std::optional<KeyLists> with_tags = std::nullopt;
  std::optional<KeyLists> with_any_tag = std::nullopt;
  std::optional<KeyLists> without_tags = std::nullopt;
  // Unless it is empty, the key that each query is the row of, which is left
  // out. A query whose key is the padding key gets no result but the popular.
  Keys own = {};
  // Whether to read those rows at the search's instant, and ignore the values
  // of `queries`.
  bool reads_own = false;

  bool HasOptions() const {
    return recall != 1 || popular || !deny.empty() || among || with_tags ||
           with_any_tag || without_tags || !own.empty();
  }
};

}  // namespace carls
