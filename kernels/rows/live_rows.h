// The rows of a table in use, and the one way to write them.
#pragma once

#include "kernels/model/stats.h"
#include "kernels/rows/budget.h"
#include "kernels/rows/recency.h"

namespace carls {

// The reads that have found nothing, for an operator to watch. Any thread may
// count one.
struct Misses {
  std::atomic<int64_t> unknown_keys = 0, fallbacks = 0, empty_results = 0;
};

// Rows that instants read and observers follow. It gives them out as const, so
// nothing but an Edit can change them. Not synchronised.
class LiveRows {
 public:
  // It takes the seed and the time from `progress`, and counts evictions there.
  LiveRows(const TableOptions& options, Progress& progress,
           std::shared_ptr<Budget> budget, std::vector<RowObserver*> observers);

  const Rows& operator*() const { return *rows_; }
  const Rows* operator->() const { return rows_.get(); }
  operator std::shared_ptr<const Rows>() const { return rows_; }
  const Recency& recency() const { return recency_; }
  Misses& misses() const { return misses_; }
  bool trains_when_full() const { return share_.trains_when_full(); }

  // Writes what `key`, whose row is `row` or kNoRow, reads as. See
  // TableOptions::width for `biased`.
  void Read(Key key, RowId row, Unknown unknown, bool biased,
            float* values) const {
    row != kNoRow ? rows_->storage().Read(row, values, biased)
                  : ReadUnknown(key, unknown, biased, values);
  }
  // Finds and reads keys. `values` has room for them.
  Buffer<RowId> FindAndRead(Keys keys, Unknown unknown, bool biased,
                            float* values, const Threads& threads) const;

 private:
  friend class Edit;

  // Rounded as a row would be. Padding reads as zeros.
  void ReadUnknown(Key key, Unknown unknown, bool biased, float* values) const;

  const TableOptions& options_;
  Progress& progress_;
  std::shared_ptr<Rows> rows_;
  Recency recency_;
  Budget::Share share_;
  std::vector<RowObserver*> observers_;
  mutable Misses misses_;
};

// One write. It may add rows, lists in `changes` what else it will change, and
// ends in Commit or Replace. If it gets to neither, its new rows go again.
class Edit {
 public:
  explicit Edit(LiveRows& live) : live_(live), kept_(live->size()) {}
  Edit(const Edit&) = delete;
  Edit& operator=(const Edit&) = delete;
  ~Edit() { Close(); }

  // Each key's row, or kNoRow for padding. New rows have state, but no values
  // other than a bias of 0.
  Buffer<RowId> FindOrAdd(Keys keys, const Threads& threads,
                          const KnownRows& known = {});
  // Gives all new rows their initial values.
  void InitializeValues(const Threads& threads);
  // Drops the new rows. From now on, a key without a row gets none.
  void Close();
  // How many keys that has left without one.
  int64_t turned_away() const { return turned_away_; }

  // Has the observers make room for these rows, or refuse them.
  void Prepare(const Rows& rows);
  // The same for a table that will have `size` rows.
  void PrepareSize(RowId size);
  // No instant reads it, so it needs only its entry in `changes`.
  Sketch& sketch() { return live_.rows_->sketch(); }

  // Has open instants copy the rows in `changes`, and calls `write`, which must
  // change nothing if it fails. Then dates the rows that were used, tells the
  // observers, and removes the rows past max_size.
  void Commit(absl::FunctionRef<void(Rows&)> write);
  // Swaps the table's rows for others, which were prepared for.
  void Replace(std::shared_ptr<Rows>& rows);

  ChangeSet changes;

 private:
  void Publish();
  void Notify(const ChangeSet& news);

  LiveRows& live_;
  const RowId kept_;
  bool closed_ = false, published_ = false;
  int64_t turned_away_ = 0;
};

}  // namespace carls
