#pragma once

#include <list>

#include "kernels/rows/observer.h"
#include "kernels/rows/row_bits.h"

namespace carls {

// Knows what has changed since some earlier states of a table, each of which
// has a mark: a number that a save of it carries. A mark costs two bits for
// each row. Not synchronised.
class Lineage final : public RowObserver {
 public:
  // That of the state which a server's log has reached. No other mark is 0.
  static constexpr int64_t kLogged = 0;

  struct Changes {
    int64_t mark;
    int64_t parent;
    RowId size;  // At the mark.
    RowBits rows = {}, sketch_lines = {};
    // Those of `rows` that differ in more than their count, date and tags.
    RowBits rewritten = {};
  };

  // Null if the table does not descend from that state, as far as it knows.
  const Changes* Since(int64_t mark) const;
  // Whether nothing has changed since a save with this mark.
  bool IsAt(int64_t mark, const Rows& rows) const;
  // Gives this mark to the table as it is now. Of the marks related to
  // `parent`, an archive will ask only for these two again.
  void Mark(int64_t mark, int64_t parent, const Rows& rows);

  void Observe(const Rows& rows, const ChangeSet& changes) override;

 private:
  std::list<Changes> marks_;  // The oldest first.
};

}  // namespace carls
