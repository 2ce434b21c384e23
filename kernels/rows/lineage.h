#pragma once

#include <cstdint>
#include <list>

#include "absl/status/status.h"
#include "kernels/rows/observer.h"
#include "kernels/rows/row_bits.h"

namespace carls {

// Knows what has changed since some earlier states of a table, each of which
// has a mark: a number that a save of it carries. A mark costs a bit for each
// row. Not synchronised.
class Lineage final : public RowObserver {
 public:
  // That of the state which a server's log has reached. No other mark is 0.
  static constexpr int64_t kLogged = 0;

  struct Changes {
    int64_t mark;
    int64_t parent;
    RowId size;  // At the mark.
    RowBits rows = {}, sketch_lines = {};
  };

  explicit Lineage(size_t sketch_lines) : sketch_lines_(sketch_lines) {}

  // Null if the table does not descend from that state, as far as it knows.
  const Changes* Since(int64_t mark) const;
  // Gives this mark to the table as it is now. Of the marks related to
  // `parent`, an archive will ask only for these two again.
  void Mark(int64_t mark, int64_t parent, RowId size);

  void Observe(const Rows& rows, const ChangeSet& changes) override;

 private:
  const size_t sketch_lines_;
  std::list<Changes> marks_;  // The oldest first.
};

}  // namespace carls
