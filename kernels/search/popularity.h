#pragma once

#include <cstdint>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "kernels/rows/observer.h"
#include "kernels/scan/filter.h"
#include "kernels/scan/query.h"

namespace carls {

// Finds the most counted rows, and reads few of the others: it keeps a ceiling
// on the counts of each run of rows. It costs nothing until its first use.
class Popularity final : public RowObserver {
 public:
  void Observe(const Rows& rows, const ChangeSet& changes) override;

  // The `count` most counted rows that pass, of equal counts the smaller key
  // first. The caller has shared the table's lock since `ranking`'s instant.
  std::vector<RowId> Top(const Ranking& ranking, const Filter& filter,
                         size_t count);

  // The same of a list, or with `by_count` false those with the smallest keys.
  static std::vector<RowId> TopOf(const Ranking& ranking,
                                  std::vector<RowId> list, size_t count,
                                  bool by_count);

 private:
  absl::Mutex mutex_;  // Readers take it to extend the ceilings.
  std::vector<int64_t> ceilings_;
  RowId covered_ = 0;
};

}  // namespace carls
