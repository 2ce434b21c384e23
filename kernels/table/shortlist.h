#ifndef CARLS_KERNELS_TABLE_SHORTLIST_H_
#define CARLS_KERNELS_TABLE_SHORTLIST_H_

#include <limits>
#include <vector>

#include "absl/types/span.h"
#include "kernels/table/keys.h"
#include "kernels/table/rows.h"

namespace carls {

// What all queries of a search have in common.
struct Ranking {
  const Rows& rows;
  KeyType key_type;
  size_t k;
  bool cosine;
};

struct Query {
  // Scales a finite `input` to a norm of zero or from 0.5 to 1, so that the
  // screens work on any size of it.
  Query(absl::Span<const float> input, bool cosine,
        std::vector<RowId> excluded);

  std::vector<float> values;
  // Turns a score of `values` into one of the input. For dot products it is a
  // power of two, so the scaling rounds nothing.
  double unit;
  std::vector<RowId> excluded;  // Sorted.
};

// The best rows for one query among those offered. The result does not depend
// on their order, nor on which hopeless rows were left out.
class Shortlist {
 public:
  struct Scored {
    double score;
    RowId row;
  };

  Shortlist(const Ranking& ranking, const Query& query);

  // No row that scores below this can make the list.
  float threshold() const { return threshold_; }

  void Offer(RowId row) {
    offered_.push_back(row);
    if (offered_.size() >= batch_) ScoreOffered();
  }

  // Scores the rows that still wait. Call it before Merge and Finish.
  void ScoreOffered();
  void Merge(const Shortlist& other);

  // At most k rows, best first, with the scores of the original input.
  absl::Span<const Scored> Finish();

 private:
  bool Better(Scored a, Scored b) const;
  double Score(const float* row, float product) const;
  void Cut();

  const Ranking& ranking_;
  const Query& query_;
  // Rows are scored in batches, so that their cache misses overlap.
  const size_t batch_;
  std::vector<RowId> offered_;
  std::vector<Scored> best_;
  // The k-th best at the last cut, once there were k.
  Scored worst_ = {0, kNoRow};
  float threshold_ = -std::numeric_limits<float>::infinity();
};

}  // namespace carls

#endif  // CARLS_KERNELS_TABLE_SHORTLIST_H_
