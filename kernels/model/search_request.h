// What a search is asked, and the one list of the kinds of filters.
#pragma once

#include <optional>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "kernels/model/keys.h"

namespace carls {

// Each has one list for all queries, or one for each. An empty tag is padding.
struct SearchFilters {
  std::optional<KeyLists> exclude = {};
  std::optional<KeyLists> allow = {};
  std::optional<KeyLists> deny = {};
  std::optional<KeyLists> among = {};
  std::optional<KeyLists> with_tags = {};
  std::optional<KeyLists> with_any_tag = {};
  std::optional<KeyLists> without_tags = {};
};

// How many of a list's keys or tags a row must have to pass.
enum class FilterRule { kAll, kAny, kNone };

struct FilterKind {
  // kKeyList is always one list for all queries.
  enum Holds { kKeyList, kKeyLists, kTagLists };

  bool has_tags() const { return holds == kTagLists; }
  // Whether an empty list is as good as none.
  bool passes_if_empty() const {
    return rule == FilterRule::kAll || rule == FilterRule::kNone;
  }

  absl::string_view name;  // In Python, in JSON and in stored graphs.
  std::optional<KeyLists> SearchFilters::* lists;
  Holds holds;
  FilterRule rule;
  // Its number in service.proto's SearchOptions, or 0 if it lies outside those.
  int field;
};

inline constexpr FilterKind kFilterKinds[] = {
    {"exclude", &SearchFilters::exclude, FilterKind::kKeyLists,
     FilterRule::kNone, 0},
    {"allow", &SearchFilters::allow, FilterKind::kKeyList, FilterRule::kAny, 0},
    {"deny", &SearchFilters::deny, FilterKind::kKeyList, FilterRule::kNone, 3},
    {"among", &SearchFilters::among, FilterKind::kKeyLists, FilterRule::kAny,
     4},
    {"with_tags", &SearchFilters::with_tags, FilterKind::kTagLists,
     FilterRule::kAll, 5},
    {"with_any_tag", &SearchFilters::with_any_tag, FilterKind::kTagLists,
     FilterRule::kAny, 6},
    {"without_tags", &SearchFilters::without_tags, FilterKind::kTagLists,
     FilterRule::kNone, 7},
};

struct SearchRequest {
  size_t query_count() const { return filters.exclude->size(); }

  absl::Span<const float> queries;
  size_t k = 0;
  // Without it, the table's own similarity.
  std::optional<bool> cosine = false;
  // `exclude` is always there, with a list for each query.
  SearchFilters filters = {};
  // With this, the keys are drawn from the softmax of their scores over it, and
  // get log probabilities for scores. The only filter is then `exclude`.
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
  // Unless it is empty, the key that each query is the row of, which is left
  // out. A query whose key is the padding key gets no result but the popular.
  Keys own = {};
  // Whether to read those rows at the search's instant, and ignore the values
  // of `queries`.
  bool reads_own = false;
  // Set on a table's own repetition of a search, which only adds to its audits.
  bool is_audit = false;
  // For a table with biases, in place of that of the loss that last trained it.
  std::optional<float> loss_temperature = {};
};

}  // namespace carls
