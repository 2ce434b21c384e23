#ifndef CARLS_KERNELS_TABLE_RECENCY_H_
#define CARLS_KERNELS_TABLE_RECENCY_H_

#include <vector>

#include "kernels/table/chunked_array.h"
#include "kernels/table/keys.h"

namespace carls {

// A table's rows in a list, from the least recently used to the most.
class Recency {
 public:
  RowId oldest() const { return ends_.newer; }

  // Makes room, so that Append cannot throw.
  void Reserve(size_t rows) { links_.Reserve(rows); }

  void ShrinkTo(size_t rows) { links_.ShrinkTo(rows); }

  // Lists a new row as the newest.
  void Append(RowId row) { Insert(row, {ends_.older, kNoRow}); }

  void Touch(RowId row) {
    Unlink(row);
    Append(row);
  }

  // As Rows::Remove: `last` takes the number of `row`.
  void Remove(RowId row, RowId last) {
    Unlink(row);
    if (row != last) Insert(row, At(last));
    links_.Trim(last);
  }

  // Oldest first.
  std::vector<RowId> Order() const {
    std::vector<RowId> order;
    for (RowId row = oldest(); row != kNoRow; row = links_[row]->newer)
      order.push_back(row);
    return order;
  }

 private:
  struct Links {
    RowId older;
    RowId newer;
  };

  // The list is a ring, which kNoRow closes.
  Links& At(RowId row) { return row == kNoRow ? ends_ : *links_[row]; }

  void Insert(RowId row, Links links) {
    At(row) = links;
    At(links.older).newer = At(links.newer).older = row;
  }

  void Unlink(RowId row) {
    const Links links = At(row);
    At(links.older).newer = links.newer;
    At(links.newer).older = links.older;
  }

  Links ends_ = {kNoRow, kNoRow};
  ChunkedArray<Links> links_;
};

}  // namespace carls

#endif  // CARLS_KERNELS_TABLE_RECENCY_H_
