#ifndef CARLS_KERNELS_TABLE_CODED_ROWS_H_
#define CARLS_KERNELS_TABLE_CODED_ROWS_H_

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "kernels/simd/screen.h"
#include "kernels/table/chunked_array.h"
#include "kernels/table/rows.h"

namespace carls {

// The copy of a table's rows that a search screens, at a byte a value. It costs
// nothing until the first search, and then only changed rows are coded again.
class CodedRows {
 public:
  explicit CodedRows(size_t dim) : blocks_(simd::BlockBytes(dim)) {}

  // For the one writer of `rows`: `changed` were changed, added or moved, and
  // the table may have shrunk. Does not throw.
  void MarkStale(const Rows& rows, absl::Span<const RowId> changed);
  void Clear() {
    coded_ = 0;
    blocks_.ShrinkTo(0);
    stale_by_block_ = std::vector<uint16_t>();
    marks_ = 0;
  }

  // For readers of `rows`, of whom there may be many at once. The blocks are
  // then good until the next writer.
  absl::Status Refresh(const Rows& rows, const Threads& threads);

  // The last strip's places beyond the table's size hold anything.
  const ChunkedArray<uint8_t>& blocks() const { return blocks_; }

 private:
  absl::Mutex refresh_mutex_;
  ChunkedArray<uint8_t> blocks_;
  // Rows from here on are stale, and below it those with a bit set.
  RowId coded_ = 0;
  std::vector<uint16_t> stale_by_block_;
  size_t marks_ = 0;
};

}  // namespace carls

#endif  // CARLS_KERNELS_TABLE_CODED_ROWS_H_
