#include "kernels/table/frequency_tree.h"

#include <algorithm>
#include <cmath>

namespace carls {
namespace {

constexpr size_t kFanOut = 8;

double SumOfFour(const double* x) { return (x[0] + x[1]) + (x[2] + x[3]); }
double NodeSum(const double* node) {
  return SumOfFour(node) + SumOfFour(node + 4);
}

// The child whose range holds `point`, which becomes relative to that range.
// Branches would be mispredicted half of the time.
size_t Descend(const double* node, double& point) {
  const auto pass = [&point](double mass) {
    const int beyond = point >= mass;
    point -= beyond * mass;
    return beyond;
  };
  size_t child = 4 * pass(SumOfFour(node));
  child += 2 * pass(node[child] + node[child + 1]);
  return child + pass(node[child]);
}

}  // namespace

double FrequencyTree::WeightOf(int64_t count) const {
  return count == 0 ? 1 : std::pow(count + 1.0, double{power_});
}

void FrequencyTree::Update(const Rows& rows, absl::Span<const RowId> changed) {
  std::vector<RowId> stale(changed.begin(), changed.end());
  size_t size = rows.size();
  size_t stale_from = size;
  for (size_t depth = 0;; ++depth) {
    if (depth == levels_.size()) levels_.emplace_back();
    Level& level = levels_[depth];
    level.sums.Reserve(RoundUp(size + 1, kFanOut));
    const auto renew = [&](size_t i) {
      *level.sums[i] = depth == 0
                           ? WeightOf(rows.count(i))
                           : NodeSum(levels_[depth - 1].sums[i * kFanOut]);
    };
    stale_from = std::min({stale_from, level.size, size});
    for (size_t i = stale_from; i < size; ++i) renew(i);
    for (size_t i = size; i < level.size; ++i) *level.sums[i] = 0;
    level.size = size;
    for (RowId& i : stale) {
      if (static_cast<size_t>(i) < stale_from) renew(i);
      i /= kFanOut;
    }
    if (size <= kFanOut) {
      levels_.resize(depth + 1);
      total_ = NodeSum(level.sums[0]);
      return;
    }
    size = CeilDiv(size, kFanOut);
    // Near the top, renewing a whole level is less work than the list.
    stale_from = size <= stale.size() ? 0 : stale_from / kFanOut;
    if (stale_from == 0) stale.clear();
  }
}

void FrequencyTree::Draw(Random& random, absl::Span<RowId> out) const {
  // A batch descends level by level, so that its cache misses overlap.
  constexpr size_t kBatch = 64;
  double points[kBatch];
  for (size_t begin = 0; begin < out.size(); begin += kBatch) {
    const absl::Span<RowId> nodes = out.subspan(begin, kBatch);
    for (size_t i = 0; i < nodes.size(); ++i) {
      points[i] = random.Uniform() * total_;
      nodes[i] = 0;
    }
    for (size_t depth = levels_.size(); depth-- > 0;) {
      const Level& level = levels_[depth];
      for (size_t i = 0; i < nodes.size(); ++i) {
        const size_t first = nodes[i] * kFanOut;
        // Rounding can carry a point just past the end.
        nodes[i] = std::min(first + Descend(level.sums[first], points[i]),
                            level.size - 1);
        if (depth > 0) {
          __builtin_prefetch(levels_[depth - 1].sums[nodes[i] * kFanOut]);
        }
      }
    }
  }
}

std::shared_ptr<const FrequencyTree> FrequencyTrees::Get(const Rows& rows,
                                                         float power) {
  constexpr size_t kMostTrees = 4;
  absl::MutexLock lock(mutex_);
  for (const auto& tree : trees_) {
    if (tree->power() == power) return tree;
  }
  auto tree = std::make_shared<FrequencyTree>(power);
  tree->Update(rows, {});
  if (trees_.size() == kMostTrees) trees_.erase(trees_.begin());
  trees_.push_back(tree);
  return tree;
}

void FrequencyTrees::Clear() {
  absl::MutexLock lock(mutex_);
  trees_.clear();
}

void FrequencyTrees::Update(const Rows& rows, absl::Span<const RowId> changed) {
  absl::MutexLock lock(mutex_);
  try {
    for (const auto& tree : trees_) tree->Update(rows, changed);
  } catch (const std::bad_alloc&) {
    trees_.clear();  // The next draw builds them again.
  }
}

}  // namespace carls
