#pragma once

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "kernels/base/chunked_array.h"
#include "kernels/base/random.h"
#include "kernels/model/change_set.h"
#include "kernels/rows/rows.h"

namespace carls {

// Draws rows in proportion to (count + 1)^power, from a tree of partial sums
// with one cache line a node. A sum is always made anew from its children, so
// it cannot drift, and equal counts give equal draws whatever their history.
class FrequencyTree {
 public:
  // All rows but a few, as the subtrees that hold none of those.
  struct Remainder {
    struct Subtree {
      // The weight of all subtrees up to this one's end.
      double end;
      RowId node;
      uint32_t depth;
    };

    double total() const { return subtrees.back().end; }

    std::vector<Subtree> subtrees;
  };

  explicit FrequencyTree(float power) : power_(power) {}

  float power() const { return power_; }
  double total() const { return total_; }
  double weight(RowId row) const { return Sum(0, row); }

  // Follows `rows`, of which only those in `changed` and those added or removed
  // at the end may differ since the last call.
  void Update(const Rows& rows, absl::Span<const RowId> changed);

  // From all rows, of which there is at least one, or from a remainder.
  void Draw(Random& random, absl::Span<RowId> out,
            const Remainder* remainder = nullptr) const;

  // `barred` is sorted, and leaves at least one row. The time is in proportion
  // to its length, however much it weighs.
  void Exclude(absl::Span<const RowId> barred, Remainder& remainder) const;

 private:
  struct Level {
    ChunkedArray<double> sums;
    size_t size = 0;
  };

  double WeightOf(int64_t count) const;
  double Sum(size_t depth, size_t node) const {
    return depth == 0 && counts_ ? WeightOf(counts_->count(node))
                                 : *levels_[depth].sums[node];
  }
  // The sums of the nodes from `first` on that share a parent, in the tree or
  // else in `room`.
  const double* Siblings(size_t depth, size_t first, double* room) const;
  // Adds what is left of the nodes from `first` on that share a parent.
  void ExcludeAmong(size_t depth, size_t first, absl::Span<const RowId> barred,
                    Remainder& remainder) const;
  // Moves `node` down to its child at `depth` that holds `point`.
  void Descend(size_t depth, RowId& node, double& point) const;

  const float power_;
  double total_ = 0;
  // Set if they are on disk. Their weights, seven eighths of a tree, are then
  // worked out when they are needed.
  const Rows* counts_ = nullptr;
  // From the rows' weights up to a level of one node.
  std::vector<Level> levels_;
};

// A table's trees, one for each power that is in use.
class FrequencyTrees final : public RowObserver {
 public:
  // For readers of `rows`, of whom there may be many at once.
  std::shared_ptr<const FrequencyTree> Get(const Rows& rows, float power);

  void Observe(const Rows& rows, const ChangeSet& changes) override;

 private:
  struct Kept {
    std::shared_ptr<FrequencyTree> tree;
    // The rows that it was updated for since it was last used.
    size_t idle_work = 0;
  };

  absl::Mutex mutex_;
  std::vector<Kept> trees_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace carls
