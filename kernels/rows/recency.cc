#include "kernels/rows/recency.h"

namespace carls {

absl::Span<RemovedRow> Recency::Surplus(const Rows& rows,
                                        absl::Span<RemovedRow> room) const {
  room = room.subspan(
      0, std::max<int64_t>(rows.size() - max_size_.value_or(kMaxRows), 0));
  for (size_t i = 0; i < room.size(); ++i)
    room[i].row = i == 0 ? ends_.newer : links_[room[i - 1].row]->newer;
  return room;
}

std::function<std::vector<RowId>()> Recency::Order(RowId size) const {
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

std::vector<RowId> Recency::LatestAmong(const RowBits& rows) const {
  std::vector<RowId> latest;
  for (RowId row = ends_.older; row != kNoRow && rows.Has(row);
       row = links_[row]->older)
    latest.push_back(row);
  std::reverse(latest.begin(), latest.end());
  return latest;
}

void Recency::Prepare(const Rows& rows) { Reserve(rows.size()); }

void Recency::Observe(const Rows& rows, const ChangeSet& changes) {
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

void Recency::Insert(RowId row, Links links) {
  At(row) = links;
  At(links.older).newer = At(links.newer).older = row;
}

void Recency::Unlink(RowId row) {
  const Links links = At(row);
  At(links.older).newer = links.newer;
  At(links.newer).older = links.older;
}

}  // namespace carls
