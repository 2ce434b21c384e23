#pragma once

#include <utility>

#include "absl/status/statusor.h"
#include "kernels/base/memory.h"
#include "kernels/base/threads.h"
#include "kernels/model/keys.h"
#include "kernels/model/options.h"
#include "kernels/rows/observer.h"
#include "kernels/rows/rows.h"

namespace carls {

// The rows that one write adds. They go again unless it reaches Keep(), so a
// write that fails, by a status or an exception, leaves none behind.
class Growth {
 public:
  Growth(Rows& rows, const TableOptions& options, const Observers& observers)
      : rows_(rows),
        options_(options),
        observers_(observers),
        kept_(rows.size()) {}
  Growth(const Growth&) = delete;
  Growth& operator=(const Growth&) = delete;
  ~Growth() { Close(); }

  // Each key's row, or kNoRow for padding. New rows have state but no values.
  absl::StatusOr<Buffer<RowId>> FindOrAdd(Keys keys, const Threads& threads,
                                          const KnownRows& known = {});

  // Drops the new rows. From now on, a key without a row gets none.
  void Close();
  // How many keys that has left without one.
  int64_t turned_away() const { return turned_away_; }

  // Gives all new rows their initial values.
  void InitializeValues(const Threads& threads);

  // Returns how many rows are new.
  RowId Keep() { return rows_.size() - std::exchange(kept_, rows_.size()); }

 private:
  Rows& rows_;
  const TableOptions& options_;
  const Observers& observers_;
  RowId kept_;
  bool closed_ = false;
  int64_t turned_away_ = 0;
};

}  // namespace carls
