#include "kernels/sampling/frequency_tree.h"

namespace carls {
namespace {

constexpr size_t kFanOutBits = 3;
constexpr size_t kFanOut = 1 << kFanOutBits;
// A batch of draws descends level by level, so that its cache misses overlap.
constexpr size_t kBatch = 64;

double SumOfFour(const double* x) { return (x[0] + x[1]) + (x[2] + x[3]); }
double NodeSum(const double* node) {
  return SumOfFour(node) + SumOfFour(node + 4);
}

// The child whose range holds `point`, which becomes relative to that range.
// Branches would be mispredicted half of the time.
size_t ChildAt(const double* node, double& point) {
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

inline const double* FrequencyTree::Siblings(size_t depth, size_t first,
                                             double* room) const {
  if (depth > 0 || !counts_) return levels_[depth].sums[first];
  for (size_t i = 0; i < kFanOut; ++i)
    room[i] = first + i < levels_[0].size ? Sum(0, first + i) : 0;
  return room;
}

void FrequencyTree::Update(const Rows& rows, absl::Span<const RowId> changed) {
  std::vector<RowId> stale(changed.begin(), changed.end());
  size_t size = rows.size();
  size_t stale_from = size;
  double room[kFanOut];
  counts_ = rows.storage().pager() ? &rows : nullptr;
  for (size_t depth = 0;; ++depth) {
    if (depth == levels_.size()) levels_.emplace_back();
    Level& level = levels_[depth];
    const bool stored = depth > 0 || !counts_;
    if (stored) level.sums.Reserve(RoundUp(size + 1, kFanOut));
    const auto renew = [&](size_t i) {
      *level.sums[i] = depth == 0
                           ? WeightOf(rows.count(i))
                           : NodeSum(Siblings(depth - 1, i * kFanOut, room));
    };
    stale_from = std::min({stale_from, level.size, size});
    for (size_t i = stale_from; stored && i < size; ++i) renew(i);
    for (size_t i = size; stored && i < level.size; ++i) *level.sums[i] = 0;
    level.size = size;
    for (RowId& i : stale) {
      if (stored && static_cast<size_t>(i) < stale_from) renew(i);
      i /= kFanOut;
    }
    if (size <= kFanOut) {
      levels_.resize(depth + 1);
      total_ = NodeSum(Siblings(depth, 0, room));
      return;
    }
    size = CeilDiv(size, kFanOut);
    // Near the top, renewing a whole level is less work than the list.
    stale_from = size <= stale.size() ? 0 : stale_from / kFanOut;
    if (stale_from == 0) stale.clear();
  }
}

inline void FrequencyTree::Descend(size_t depth, RowId& node,
                                   double& point) const {
  const Level& level = levels_[depth];
  const size_t first = node * kFanOut;
  // Rounding can carry a point just past the end.
  double room[kFanOut];
  node = std::min(first + ChildAt(Siblings(depth, first, room), point),
                  level.size - 1);
  if (depth > size_t{counts_ != nullptr})
    __builtin_prefetch(levels_[depth - 1].sums[node * kFanOut]);
}

void FrequencyTree::Exclude(absl::Span<const RowId> barred,
                            Remainder& remainder) const {
  remainder.subtrees.clear();
  ExcludeAmong(levels_.size() - 1, 0, barred, remainder);
}

void FrequencyTree::ExcludeAmong(size_t depth, size_t first,
                                 absl::Span<const RowId> barred,
                                 Remainder& remainder) const {
  const Level& level = levels_[depth];
  auto& subtrees = remainder.subtrees;
  for (size_t node = first; node < std::min(first + kFanOut, level.size);
       ++node) {
    size_t inside = 0;
    while (inside < barred.size() &&
           static_cast<size_t>(barred[inside]) >> kFanOutBits * depth == node)
      ++inside;
    if (inside == 0) {
      subtrees.push_back(
          {(subtrees.empty() ? 0 : remainder.total()) + Sum(depth, node),
           static_cast<RowId>(node), static_cast<uint32_t>(depth)});
    } else if (depth > 0) {
      ExcludeAmong(depth - 1, node * kFanOut, barred.first(inside), remainder);
    }
    barred.remove_prefix(inside);
  }
}

void FrequencyTree::Draw(Random& random, absl::Span<RowId> out,
                         const Remainder* remainder) const {
  double points[kBatch];
  size_t depths[kBatch];
  for (size_t begin = 0; begin < out.size(); begin += kBatch) {
    const absl::Span<RowId> nodes = out.subspan(begin, kBatch);
    for (size_t i = 0; i < nodes.size(); ++i) {
      points[i] = random.Uniform() * (remainder ? remainder->total() : total_);
      nodes[i] = 0;
      depths[i] = levels_.size();
      if (remainder == nullptr) continue;
      const auto& chosen = *std::partition_point(
          remainder->subtrees.begin(), remainder->subtrees.end() - 1,
          [&](const auto& tree) { return tree.end <= points[i]; });
      nodes[i] = chosen.node;
      depths[i] = chosen.depth;
      points[i] = random.Uniform() * Sum(chosen.depth, chosen.node);
    }
    for (size_t depth = levels_.size(); depth-- > 0;) {
      for (size_t i = 0; i < nodes.size(); ++i) {
        if (depth < depths[i]) Descend(depth, nodes[i], points[i]);
      }
    }
  }
}

std::shared_ptr<const FrequencyTree> FrequencyTrees::Get(const Rows& rows,
                                                         float power) {
  absl::MutexLock lock(mutex_);
  for (Kept& kept : trees_) {
    if (kept.tree->power() != power) continue;
    kept.idle_work = 0;
    return kept.tree;
  }
  // As many as fit in this, but at least eight. Past that the newest makes
  // room, so that powers which take turns lose one tree and not all.
  constexpr size_t kMostBytes = 256 << 20;
  const size_t most = std::clamp<size_t>(
      kMostBytes / (size_t{9} * rows.size() + (1 << 20)), 8, 256);
  if (trees_.size() >= most) trees_.resize(most - 1);
  auto tree = std::make_shared<FrequencyTree>(power);
  tree->Update(rows, {});
  trees_.push_back({tree});
  return tree;
}

void FrequencyTrees::Observe(const Rows& rows, const ChangeSet& changes) {
  absl::MutexLock lock(mutex_);
  if (changes.replaced || changes.shrunk || changes.all_recounted)
    trees_.clear();
  // A tree goes once keeping it unused has cost more than building it anew.
  constexpr size_t kLeastWork = 1 << 16;
  const auto is_idle = [&](const Kept& kept) {
    return kept.idle_work > kLeastWork + rows.size();
  };
  trees_.erase(std::remove_if(trees_.begin(), trees_.end(), is_idle),
               trees_.end());
  if (trees_.empty()) return;
  try {
    std::vector<RowId> changed;
    std::remove_copy(changes.recounted.begin(), changes.recounted.end(),
                     std::back_inserter(changed), kNoRow);
    for (const RemovedRow& removed : changes.removed)
      changed.push_back(removed.row);
    for (Kept& kept : trees_) {
      kept.tree->Update(rows, changed);
      kept.idle_work += changed.size() + kBatch;
    }
  } catch (const std::bad_alloc&) {
    trees_.clear();  // The next draw builds them again.
  }
}

}  // namespace carls
