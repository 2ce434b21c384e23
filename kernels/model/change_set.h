#pragma once

#include <numeric>

#include "kernels/model/keys.h"

namespace carls {

// A row that has gone. The table's last row took its number, so that numbers
// stay dense.
struct RemovedRow {
  RowId row;
  // The number that the last row had. It is `row` if that was the last itself.
  RowId moved_from = kNoRow;
  uint64_t fingerprint = 0;
};

// A row that an overwrite has given another number, or kNoRow.
struct MovedRow {
  RowId from;
  RowId to;
};

// What one write did to a table's rows. Its lists may repeat a row, and may
// hold kNoRow. A change set that removes rows does nothing else.
struct ChangeSet {
  // Calls visit(list) on lists that cover the rows of which anything changes in
  // place, in a table of `size` rows. Those that are new or recounted are also
  // used, rewritten or retagged.
  template <class Visit>
  void ForChanged(RowId size, const Visit& visit) const {
    std::for_each(rewritten.begin(), rewritten.end(), visit);
    visit(used);
    visit(retagged);
    RowId some[1024];
    for (RowId row = 0; all_recounted && row < size; row += std::size(some)) {
      std::iota(some, std::end(some), row);
      visit(absl::MakeConstSpan(some).subspan(0, size - row));
    }
  }

  // All rows are others than before, as after a restore.
  bool replaced = false;
  // Most rows have gone lately, and their memory is to be given back.
  bool shrunk = false;
  // How many rows at the end of the table are new.
  RowId created = 0;
  // Lists of the rows whose values or optimizer state have changed.
  std::vector<absl::Span<const RowId>> rewritten;
  // The rows whose count has changed.
  absl::Span<const RowId> recounted;
  // Any row's count or time may have changed.
  bool all_recounted = false;
  // The rows whose tags may have changed.
  absl::Span<const RowId> retagged;
  // The rows that were counted, added or assigned, under max_size the latest
  // last.
  absl::Span<const RowId> used;
  // In the order of their removal, each by its number at that moment.
  absl::Span<const RemovedRow> removed;
  // The lines of the sketch that have changed, unless any may have.
  absl::Span<const RowId> sketched;
  bool all_sketched = false;

  // An overwrite lists its rows as rewritten and recounted, and may change the
  // table's size. These say what it does to the order of use: the rows that
  // have left it, then those that keep their place under a lower number, by
  // that number; and the rows that enter it, the latest last.
  absl::Span<const MovedRow> moved;
  absl::Span<const RowId> entered;
};

}  // namespace carls
