#ifndef CARLS_KERNELS_INDEX_SEARCH_INDEX_H_
#define CARLS_KERNELS_INDEX_SEARCH_INDEX_H_

#include <atomic>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "kernels/base/random.h"
#include "kernels/base/threads.h"
#include "kernels/index/cells.h"
#include "kernels/index/evidence.h"
#include "kernels/index/stale_rows.h"
#include "kernels/rows/observer.h"

namespace carls {

// The cells that a search screens. They cost nothing until the first search. A
// write only marks its rows, and the next search brings those up to date.
class SearchIndex final : public RowObserver {
 public:
  // Whether a table has enough rows to gain from dividing its bands.
  static bool IsWorthDividing(const Rows& rows) {
    return rows.size() >= 1 << 14;
  }

  void Observe(const Rows& rows, const ChangeSet& changes) override;

  // Calls `use` with the cells of `rows` as they are now. From the first call
  // that asks to `divide` them on, the bands are divided into cells of like
  // direction. For readers of `rows`, of whom there may be many at once.
  absl::Status Read(const Rows& rows, bool divide, const Threads& threads,
                    absl::FunctionRef<void(const Cells&)> use);

  Evidence& evidence() { return evidence_; }
  int64_t bytes() const { return bytes_ + evidence_.bytes(); }
  // The estimate for the latest search that was asked for less than all.
  float recall() const { return recall_; }
  void set_recall(float recall) { recall_ = recall; }

 private:
  bool IsCurrent(const Rows& rows, bool divide) const;
  absl::Status Refresh(const Rows& rows, bool divide, const Threads& threads);
  void Reset();

  // Guards all below against other readers. A writer of the rows is alone.
  absl::Mutex mutex_;
  std::optional<Cells> cells_;
  bool divided_ = false;
  // Whether a refresh was cancelled before it had split all cells.
  bool unfinished_ = false;
  // The rows that have a place. Those from `kept_` on have been removed since.
  RowId placed_ = 0;
  RowId kept_ = 0;
  StaleRows stale_;
  // How many more rows may change before the frame is looked at again.
  int64_t until_refit_ = 0;
  Random random_{0};

  Evidence evidence_;
  std::atomic<int64_t> bytes_ = 0;
  std::atomic<float> recall_ = 1;
};

}  // namespace carls

#endif  // CARLS_KERNELS_INDEX_SEARCH_INDEX_H_
