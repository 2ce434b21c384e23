#ifndef CARLS_KERNELS_TABLE_GROWTH_H_
#define CARLS_KERNELS_TABLE_GROWTH_H_

#include <utility>

#include "absl/status/statusor.h"
#include "kernels/table/budget.h"
#include "kernels/table/options.h"
#include "kernels/table/rows.h"

namespace carls {

// The rows that one write adds. They go again unless it reaches Keep(), so a
// write that fails, by a status or an exception, leaves none behind.
class Growth {
 public:
  Growth(Rows& rows, const TableOptions& options, Budget::Share& share)
      : rows_(rows), options_(options), share_(share), kept_(rows.size()) {}
  Growth(const Growth&) = delete;
  Growth& operator=(const Growth&) = delete;
  ~Growth();

  // Each key's row, or kNoRow for padding. New rows have slots but no values.
  absl::StatusOr<Buffer<RowId>> FindOrAdd(Keys keys, const Threads& threads);

  // Gives all new rows their initial values.
  void InitializeValues(const Threads& threads);

  // Returns how many rows are new.
  RowId Keep() { return rows_.size() - std::exchange(kept_, rows_.size()); }

 private:
  Rows& rows_;
  const TableOptions& options_;
  Budget::Share& share_;
  RowId kept_;
};

}  // namespace carls

#endif  // CARLS_KERNELS_TABLE_GROWTH_H_
