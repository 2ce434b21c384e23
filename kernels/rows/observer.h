#pragma once

#include "kernels/rows/rows.h"

namespace carls {

// Something that derives from a table's rows, and follows every write. Both
// methods are called by the table's one writer, while nobody reads.
class RowObserver {
 public:
  virtual ~RowObserver() = default;

  // Comes before a write that would leave the table with these rows. It makes
  // room for them, or refuses the write by a Failure or by std::bad_alloc.
  virtual void Prepare(const Rows&) {}

  // Comes after each write, with empty changes if that was undone. It does not
  // throw.
  virtual void Observe(const Rows& rows, const ChangeSet& changes) = 0;
};

}  // namespace carls
