#pragma once

#include <functional>

#include "kernels/base/chunked_array.h"
#include "kernels/model/change_set.h"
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
                                 absl::Span<RemovedRow> room) const {
    room = room.subspan(
        0, std::max<int64_t>(rows.size() - max_size_.value_or(kMaxRows), 0));
    for (size_t i = 0; i < room.size(); ++i)
      room[i].row = i == 0 ? ends_.newer : links_[room[i - 1].row]->newer;
    return room;
  }

  // Returns a function that lists the rows as they are now, oldest first. That
  // is slow, and needs no lock.
  std::function<std::vector<RowId>()> Order(RowId size) const {
    std::vector<RowId> newer(max_size_ ? size : 0);
    for (size_t row = 0; row < newer.size(); ++row)
      newer[row] = links_[row]->newer;
    return [newer = std::move(newer), oldest = ends_.newer] {
      std::vector<RowId> order;
      order.reserve(newer.size());
      for (RowId row = oldest; row != kNoRow; row = newer[row])
        order.push_back(row);
      return order;
    };
  }

  // The end of that list, as far as all its rows are among these.
  std::vector<RowId> LatestAmong(const RowBits& rows) const {
    std::vector<RowId> latest;
    for (RowId row = ends_.older; row != kNoRow && rows.Has(row);
         row = links_[row]->older)
      latest.push_back(row);
    std::reverse(latest.begin(), latest.end());
    return latest;
  }

  void Reserve(RowId size) {
    if (max_size_) links_.Reserve(size);
  }

  void Prepare(const Rows& rows) override { Reserve(rows.size()); }

  void Observe(const Rows& rows, const ChangeSet& changes) override {
    if (!max_size_) return;
    if (changes.replaced) ends_ = {kNoRow, kNoRow};
    for (RowId row = changes.replaced ? 0 : rows.size() - changes.created;
         row < rows.size(); ++row)
      Append(row);
    for (RowId row : changes.used) {
      if (row == kNoRow) continue;
      Unlink(row);
      Append(row);
    }
    for (const RemovedRow& removed : changes.removed) {
      Unlink(removed.row);
      if (removed.moved_from != removed.row)
        Insert(removed.row, At(removed.moved_from));
    }
    for (const auto [from, to] : changes.moved)
      to == kNoRow ? Unlink(from) : Insert(to, At(from));
    for (RowId row : changes.entered) Append(row);
    changes.replaced || changes.shrunk ? links_.ShrinkTo(rows.size())
                                       : links_.Trim(rows.size());
  }

 private:
  struct Links {
    RowId older;
    RowId newer;
  };

  // The list is a ring, which kNoRow closes.
  Links& At(RowId row) { return row == kNoRow ? ends_ : *links_[row]; }
  void Append(RowId row) { Insert(row, {ends_.older, kNoRow}); }
  void Insert(RowId row, Links links) {
    At(row) = links;
    At(links.older).newer = At(links.newer).older = row;
  }

  void Unlink(RowId row) {
    const Links links = At(row);
    At(links.older).newer = links.newer;
    At(links.newer).older = links.older;
  }

  const std::optional<int64_t> max_size_;
  Links ends_ = {kNoRow, kNoRow};
  ChunkedArray<Links> links_;
};

}  // namespace carls
