#pragma once

#include <functional>

#include "kernels/base/chunked_array.h"
#include "kernels/model/change_set.h"
#include "kernels/rows/observer.h"
#include "kernels/rows/row_bits.h"
#include "kernels/rows/rows.h"

namespace carls {

// Under max_size, a table's rows in a list from the least recently used to the
// most. Without, it lists nothing and costs nothing.
class Recency final : public RowObserver {
 public:
  explicit Recency(std::optional<int64_t> max_size) : max_size_(max_size) {}

  // Names the oldest rows that are past max_size, as many as fit in `room`.
  absl::Span<RemovedRow> Surplus(const Rows& rows,
                                 absl::Span<RemovedRow> room) const;
  // Returns a function that lists the rows as they are now, oldest first. That
  // is slow, and needs no lock.
  std::function<std::vector<RowId>()> Order(RowId size) const;
  // The end of that list, as far as all its rows are among these.
  std::vector<RowId> LatestAmong(const RowBits& rows) const;

  void Reserve(RowId size) {
    if (max_size_) links_.Reserve(size);
  }

  void Prepare(const Rows& rows) override;
  void Observe(const Rows& rows, const ChangeSet& changes) override;

 private:
  struct Links {
    RowId older;
    RowId newer;
  };

  // The list is a ring, which kNoRow closes.
  Links& At(RowId row) { return row == kNoRow ? ends_ : *links_[row]; }
  void Append(RowId row) { Insert(row, {ends_.older, kNoRow}); }
  void Insert(RowId row, Links links);
  void Unlink(RowId row);

  const std::optional<int64_t> max_size_;
  Links ends_ = {kNoRow, kNoRow};
  ChunkedArray<Links> links_;
};

}  // namespace carls
