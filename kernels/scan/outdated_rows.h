#pragma once

#include "kernels/index/search_index.h"
#include "kernels/scan/filter.h"

namespace carls {

// The rows of some cells that are no longer as the cells have them. The table
// may not even have a row of that number.
class OutdatedRows {
 public:
  OutdatedRows(const SearchIndex::Lag& lag, RowId table_size)
      : placed_(lag.placed), kept_(lag.kept), changed_(table_size, lag.rows) {}

  bool Has(RowId row) const { return row >= kept_ || changed_.Has(row); }
  // All rows of the cells.
  RowId placed() const { return placed_; }

 private:
  const RowId placed_, kept_;
  const RowSet changed_;
};

}  // namespace carls
