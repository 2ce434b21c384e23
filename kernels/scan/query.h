#pragma once

#include <algorithm>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "kernels/index/search_index.h"
#include "kernels/model/keys.h"
#include "kernels/rows/instant.h"
#include "kernels/scan/filter.h"

namespace carls {

struct Scored {
  double score;
  RowId row;
};

// What all queries of a search have in common.
struct Ranking {
  // These two need a reader of the rows.
  bool Before(Scored a, Scored b) const {
    return a.score != b.score ? a.score > b.score : KeyBefore(a.row, b.row);
  }
  bool KeyBefore(RowId a, RowId b) const {
    return KeyLess(key_type, rows.key(a), rows.key(b));
  }
  bool IsOutdated(RowId row) const { return lag && lag->Outdates(row); }
  // Whether a row of the cells may be in an answer.
  bool Admits(const Filter& filter, RowId row) const {
    return !IsOutdated(row) && filter.Passes(row);
  }
  size_t rows_in_cells() const { return lag ? lag->placed : rows.size(); }

  const Instant& rows;
  KeyType key_type;
  size_t k;
  bool cosine;
  // Unless it is 0, a score is the similarity over this, plus the row's bias.
  float temperature = 0;
  // Says which rows to pass over in the cells, if there are any.
  const SearchIndex::Lag* lag = nullptr;
};

struct Query {
  // Scales a finite `input` to a norm of zero or from 0.5 to 1, so that the
  // screens work on any size of it.
  Query(size_t number, absl::Span<const float> input, bool cosine,
        const Filter& filter, std::vector<RowId> excluded,
        float temperature = 0);

  bool Excludes(RowId row) const {
    return std::binary_search(excluded.begin(), excluded.end(), row);
  }

  size_t number;  // In its request.
  std::vector<float> values;
  float norm;
  // Turns a score of `values` into one of the input. For dot products it is a
  // power of two, so the scaling rounds nothing.
  double unit;
  double bias_weight;  // What a bias of 1 adds to a score of `values`.
  const Filter* filter;
  std::vector<RowId> excluded;  // Sorted.
};

using Queries = absl::Span<const Query* const>;

// Takes a query's result: at most k rows, best first, with the scores of the
// original input. It is called from several threads at once.
using Answer = absl::FunctionRef<void(const Query&, absl::Span<const Scored>)>;

// Some rows' values, ready for many queries to score. Every score that a table
// returns is made here, so that no way of searching rounds differently.
class RowTile {
 public:
  static constexpr size_t kMostRows = 64;

  // Prefetches the rows after the first kMostRows, which it takes.
  RowTile(const Ranking& ranking, absl::Span<const RowId> rows);

  absl::Span<const RowId> rows() const { return rows_; }
  // Writes each row's score for `query.values`.
  void Score(const Query& query, double* scores);

 private:
  const bool cosine_;
  const Instant::Reader reader_;
  const absl::Span<const RowId> rows_;
  // How many of `values_` are known.
  size_t known_;
  bool measured_ = false;
  const void* values_[2 * kMostRows];
  float norms_[kMostRows], biases_[kMostRows];
};

}  // namespace carls
