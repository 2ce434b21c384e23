#pragma once

#include "kernels/model/keys.h"

namespace carls {

// Numbers distinct rows in the order of their first insertion. Made for hot
// loops: it never grows, and is cheap to reset. kNoRow may not be inserted.
class RowMap {
 public:
  static constexpr int32_t kAbsent = -1;

  // Empties the map and makes room for `most` rows.
  void Reset(size_t most) {
    // Small maps are kept sparse, so that a probe's first branch is
    // predictable.
    const size_t places = most < 4096 ? 4 * most + 64 : 2 * most;
    for (shift_ = 64; size_t{1} << (64 - shift_) < places;) --shift_;
    entries_.assign(size_t{1} << (64 - shift_), {kNoRow, kAbsent});
    size_ = 0;
  }

  size_t size() const { return size_; }

  // The row's number, or kAbsent.
  int32_t Find(RowId row) const { return entries_[Place(row)].number; }
  bool Contains(RowId row) const { return Find(row) != kAbsent; }

  // Whether the row was new.
  bool Insert(RowId row) {
    Entry& entry = entries_[Place(row)];
    if (entry.row != kNoRow) return false;
    entry = {row, size_++};
    return true;
  }

 private:
  struct Entry {
    RowId row;
    int32_t number;
  };

  size_t Place(RowId row) const {
    size_t i = row * uint64_t{0x9e3779b97f4a7c15} >> shift_;
    while (entries_[i].row != kNoRow && entries_[i].row != row) {
      i = (i + 1) & (entries_.size() - 1);
    }
    return i;
  }

  std::vector<Entry> entries_;
  int shift_ = 0;
  int32_t size_ = 0;
};

}  // namespace carls
