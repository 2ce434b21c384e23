#ifndef CARLS_KERNELS_SEARCH_SHORTLIST_H_
#define CARLS_KERNELS_SEARCH_SHORTLIST_H_

#include <limits>
#include <vector>

#include "absl/types/span.h"
#include "kernels/base/memory.h"
#include "kernels/model/keys.h"
#include "kernels/rows/rows.h"
#include "kernels/simd/candidates.h"

namespace carls {

// What all queries of a search have in common.
struct Ranking {
  const Rows& rows;
  KeyType key_type;
  size_t k;
  bool cosine;
  // How many rows a query may be offered.
  size_t candidates;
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
//
// Scoring a row is a cache miss, so added rows wait. Now and then the most
// promising are scored, which raises the threshold and rules most of the others
// out.
class Shortlist {
 public:
  struct Scored {
    double score;
    RowId row;
  };
  static constexpr float kNoBound = std::numeric_limits<float>::infinity();

  Shortlist(const Ranking& ranking, const Query& query);
  Shortlist(Shortlist&&) = default;

  // No row that scores below this can make the list.
  float threshold() const { return threshold_; }
  size_t rows_scored() const { return rows_scored_; }

  // Where a screen adds its rows, up to kMostScreenRows between two Reviews.
  simd::Candidates& waiting() { return waiting_; }

  // Thins the waiting rows out if they are many, and says whether it did.
  bool Review() {
    if (waiting_.count < backlog_) return false;
    Thin();
    return true;
  }

  // Adds a row of which nothing is known.
  void Add(RowId row) {
    waiting_.rows[waiting_.count] = row;
    waiting_.bounds[waiting_.count++] = kNoBound;
    Review();
  }

  // Decides on the rows that still wait. Call it before Merge and Finish.
  void Settle();
  void Merge(const Shortlist& other);

  // At most k rows, best first, with the scores of the original input.
  absl::Span<const Scored> Finish();

 private:
  bool Better(Scored a, Scored b) const;
  double Score(const float* row, float product) const;
  void Thin();
  // Scores the waiting rows whose bound is at least `least`, and then drops
  // those that the new threshold rules out.
  void ScoreFrom(float least);
  void ScoreRows(absl::Span<const RowId> rows);
  void Cut();
  void SetBacklog(size_t backlog);

  const Ranking& ranking_;
  const Query& query_;
  size_t backlog_ = 0;
  // Refers to the two buffers.
  simd::Candidates waiting_ = {};
  Buffer<RowId> rows_;
  Buffer<float> bounds_;
  std::vector<Scored> best_;
  float threshold_ = -kNoBound;
  size_t rows_scored_ = 0;
};

}  // namespace carls

#endif  // CARLS_KERNELS_SEARCH_SHORTLIST_H_
