#include "kernels/search/popularity.h"

#include <algorithm>
#include <utility>

namespace carls {
namespace {

constexpr RowId kRunRows = 256;

}  // namespace

void Popularity::Observe(const Rows& rows, const ChangeSet& changes) {
  if (changes.replaced || changes.shrunk || changes.all_recounted) {
    covered_ = 0;
    ceilings_ = std::vector<int64_t>();
  }
  covered_ = std::min(covered_, rows.size());
  const auto raise = [&](RowId row) {
    if (row == kNoRow || row >= covered_) return;
    int64_t& ceiling = ceilings_[row / kRunRows];
    ceiling = std::max(ceiling, rows.count(row));
  };
  std::for_each(changes.recounted.begin(), changes.recounted.end(), raise);
  for (const RemovedRow& removed : changes.removed) raise(removed.row);
}

std::vector<RowId> Popularity::TopOf(const Ranking& ranking,
                                     std::vector<RowId> list, size_t count,
                                     bool by_count) {
  constexpr size_t kAtOnce = 1 << 16;
  const auto before = [&](RowId a, RowId b) {
    const int64_t more =
        by_count ? ranking.rows.count(a) - ranking.rows.count(b) : 0;
    return more != 0 ? more > 0 : ranking.KeyBefore(a, b);
  };
  // The best so far, and then the next rows.
  std::vector<RowId> best;
  for (size_t first = 0; first < list.size(); first += kAtOnce + count) {
    const auto next = absl::MakeSpan(list).subspan(first, kAtOnce + count);
    best.insert(best.end(), next.begin(), next.end());
    const auto middle = best.begin() + std::min(count, best.size());
    const Instant::Reader reader(ranking.rows);
    std::partial_sort(best.begin(), middle, best.end(), before);
    best.erase(middle, best.end());
  }
  return best;
}

std::vector<RowId> Popularity::Top(const Ranking& ranking, const Filter& filter,
                                   size_t count) {
  const Instant& rows = ranking.rows;
  if (filter.listing_cost() <= count * kRunRows / 4)
    return TopOf(ranking, filter.List(), count, true);
  std::vector<std::pair<int64_t, RowId>> runs;
  {
    absl::MutexLock lock(mutex_);
    ceilings_.resize(CeilDiv(rows.size(), kRunRows));
    for (; covered_ < rows.size(); ++covered_) {
      int64_t& ceiling = ceilings_[covered_ / kRunRows];
      ceiling = std::max(ceiling, rows.count(covered_));
    }
    for (size_t run = 0; run < ceilings_.size(); ++run)
      runs.emplace_back(ceilings_[run], run * kRunRows);
  }
  std::make_heap(runs.begin(), runs.end());
  std::vector<RowId> best;
  int64_t least = 0;
  while (!runs.empty() && runs.front().first >= least) {
    const RowId first = runs.front().second;
    std::pop_heap(runs.begin(), runs.end());
    runs.pop_back();
    for (RowId row = first; row < std::min(first + kRunRows, rows.size());
         ++row) {
      if (rows.count(row) >= least && filter.Passes(row)) best.push_back(row);
    }
    if (best.size() < 2 * count) continue;
    best = TopOf(ranking, std::move(best), count, true);
    least = rows.count(best.back());
  }
  return TopOf(ranking, std::move(best), count, true);
}

}  // namespace carls
