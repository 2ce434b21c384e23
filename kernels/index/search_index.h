#pragma once

#include <algorithm>
#include <atomic>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "kernels/base/random.h"
#include "kernels/base/threads.h"
#include "kernels/index/cells.h"
#include "kernels/index/evidence.h"
#include "kernels/rows/instant.h"
#include "kernels/rows/row_bits.h"
#include "kernels/rows/rows.h"

namespace carls {

// The cells that a search screens. They cost nothing until the first search. A
// write only marks its rows, and never waits for a search. The next search
// brings those rows up to date, once the searches before it have ended. While a
// long one lasts, the next ones score those rows apart instead.
class SearchIndex final : public RowObserver {
 public:
  // Whether a table has enough rows to gain from dividing its bands.
  static bool IsWorthDividing(RowId rows) { return rows >= 1 << 14; }

  // What a reader wants of the cells.
  struct Use {
    bool divided;
    bool cosine;
    // Whether others should rather not wait for its end.
    bool is_long = false;
    // Whether it would rather not be called than bring the cells up to date.
    bool is_optional = false;
  };

  // What writers have done that the cells have not followed.
  struct Lag {
    // Whether a row of the cells is no longer as they have it. The table may
    // not even have a row of that number.
    bool Outdates(RowId row) const {
      return row >= kept || std::binary_search(rows.begin(), rows.end(), row);
    }

    // The cells have `placed` rows, of which the table has lost those from
    // `kept` on.
    RowId placed, kept;
    // The rows that have changed, in order. A User also gets the new ones.
    std::vector<RowId> rows;
  };
  // The lag is null if there is none.
  using User = absl::FunctionRef<void(const Cells&, const Lag*)>;

  void Observe(const Rows& rows, const ChangeSet& changes) override;
  // Changes with every write. Needs the table's lock.
  uint64_t version() const { return version_; }

  // Calls `now` with the table's `mutex` shared, for its rows as they are. Then
  // calls `use` with the cells of those rows, without the lock. From the first
  // call that wants them `divided` on, the bands of a large table are divided
  // into cells of like direction. They suit the cosine alone until a reader
  // comes for the dot product. Safe to call from many threads.
  void Read(absl::Mutex& mutex, absl::FunctionRef<const Instant&()> now,
            Use wanted, const Threads& threads, User use);

  bool serves_dot() const { return serves_dot_; }
  Evidence& evidence() { return evidence_; }
  int64_t bytes() const { return bytes_ + evidence_.bytes(); }
  // The estimate for the latest search that was asked for less than all.
  float recall() const { return recall_; }
  void set_recall(float recall) { recall_ = recall; }

 private:
  void Refresh(const Instant& rows, Lag lag, bool replaced, bool divide,
               const Threads& threads);
  void Reset();

  // One reader at a time takes the news and acts on it.
  absl::Mutex turn_;

  // A writer has these to itself, and so has the reader whose turn it is while
  // it shares the table's lock.
  uint64_t version_ = 0;
  RowId kept_ = 0;
  RowBits stale_;
  bool replaced_ = false;

  // Written under `turn_`.
  std::atomic<bool> serves_dot_ = false;

  // What follows is written under this and `turn_`, and read under either.
  absl::Mutex cells_mutex_ ABSL_ACQUIRED_AFTER(turn_);
  std::optional<Cells> cells_;
  bool divided_ = false;
  // Whether a refresh was cancelled before it had split all cells.
  bool unfinished_ = false;
  RowId placed_ = 0;  // The rows that have a place.
  // How many more rows may change before the frame is looked at again.
  int64_t until_refit_ = 0;
  Random random_{0};

  Evidence evidence_;
  std::atomic<int> long_readers_ = 0;
  std::atomic<int64_t> bytes_ = 0;
  std::atomic<float> recall_ = 1;
};

}  // namespace carls
