#pragma once

#include <cmath>
#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "kernels/base/memory.h"
#include "kernels/model/keys.h"
#include "kernels/scan/query.h"
#include "kernels/simd/screen.h"

namespace carls {

// The best rows for one query among those offered. The result does not depend
// on their order, nor on which hopeless rows were left out.
//
// Scoring a row is a cache miss, so added rows wait. Now and then the most
// promising are scored, which raises the threshold and rules most of the others
// out.
class Shortlist {
 public:
  Shortlist(const Ranking& ranking, const Query& query)
      : ranking_(ranking), query_(query) {}
  Shortlist(Shortlist&&) = default;

  // No row that scores below this can make the list.
  float threshold() const { return threshold_; }
  // Once scores have tied: a row that no tie with a later key can displace.
  const std::optional<Scored>& last() const { return last_; }

  // Where a screen adds its rows, up to kMostTileRows between two Reviews.
  simd::Candidates& waiting() {
    if (backlog_ == 0) SetBacklog(0);
    return waiting_;
  }

  // Thins the waiting rows out if they are many. These return how many rows
  // they scored.
  size_t Review() { return waiting_.count < backlog_ ? 0 : Raise(); }
  // Brings the threshold up to date.
  size_t Raise();

  // Scores a tile of rows now. Those whose bit in `late` is set have a key
  // after that of last().
  void Offer(RowTile& tile, uint64_t late);

  // Decides on the rows that still wait. Call it before Merge and Finish.
  void Settle();
  // After Settle: the best k rows so far and perhaps a few more, in no order.
  absl::Span<const Scored> best() const { return best_; }
  // For a list that will be merged into `other`.
  void StartFrom(const Shortlist& other) { threshold_ = other.threshold_; }
  void Merge(const Shortlist& other);

  // At most k rows, best first, with the scores of the original input.
  absl::Span<const Scored> Finish();

 private:
  bool Better(Scored a, Scored b) const { return ranking_.Before(a, b); }
  // Drops the waiting rows that the filter does not pass.
  void Sift();
  // Scores the waiting rows whose bound is at least `least`, and then drops
  // those that the new threshold rules out.
  size_t ScoreFrom(float least);
  void Cut();
  void SetBacklog(size_t backlog);

  const Ranking& ranking_;
  const Query& query_;
  size_t backlog_ = 0;
  // Refers to the two buffers. The first `sifted_` pass the filter.
  simd::Candidates waiting_ = {};
  size_t sifted_ = 0;
  std::vector<RowId> rows_;
  std::vector<float> bounds_;
  std::vector<Scored> best_;
  float threshold_ = -INFINITY;
  std::optional<Scored> last_;
};

}  // namespace carls
