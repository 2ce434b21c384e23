#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "kernels/rows/rows.h"
#include "kernels/scan/filter.h"
#include "kernels/scan/query.h"

namespace carls {

inline constexpr RowId kRunRows = 256;

// Finds the most counted rows, and reads few of the others: it keeps a ceiling
// on the counts of each run of rows. It costs nothing until its first use.
class Popularity final : public RowObserver {
 public:
  void Observe(const Rows& rows, const ChangeSet& changes) override {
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

  // The `count` most counted rows that pass, of equal counts the smaller key
  // first. The caller has shared the table's lock since `ranking`'s instant.
  std::vector<RowId> Top(const Ranking& ranking, const Filter& filter,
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

  // The same of a list, or with `by_count` false those with the smallest keys.
  static std::vector<RowId> TopOf(const Ranking& ranking,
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

 private:
  absl::Mutex mutex_;  // Readers take it to extend the ceilings.
  std::vector<int64_t> ceilings_;
  RowId covered_ = 0;
};

}  // namespace carls
