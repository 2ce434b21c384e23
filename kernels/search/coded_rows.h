#ifndef CARLS_KERNELS_SEARCH_CODED_ROWS_H_
#define CARLS_KERNELS_SEARCH_CODED_ROWS_H_

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "kernels/base/chunked_array.h"
#include "kernels/base/threads.h"
#include "kernels/model/change_set.h"
#include "kernels/model/keys.h"
#include "kernels/rows/observer.h"
#include "kernels/rows/rows.h"
#include "kernels/simd/screen.h"

namespace carls {

// The copy of a table's rows that a search screens, at a byte a value. It costs
// nothing until the first search, and then only changed rows are coded again.
class CodedRows final : public RowObserver {
 public:
  explicit CodedRows(size_t dim) : blocks_(simd::BlockBytes(dim)) {}

  void Observe(const Rows& rows, const ChangeSet& changes) override;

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

#endif  // CARLS_KERNELS_SEARCH_CODED_ROWS_H_
