#pragma once

#include <vector>

#include "absl/status/status.h"
#include "kernels/base/memory.h"
#include "kernels/base/status.h"
#include "kernels/model/change_set.h"
#include "kernels/rows/rows.h"

namespace carls {

// Something that derives from a table's rows, and follows every write. Both
// methods are called by the table's one writer, while nobody reads.
class RowObserver {
 public:
  virtual ~RowObserver() = default;

  // Comes before a write that would leave the table with these rows. It makes
  // room for them, or refuses the write by a status or by std::bad_alloc.
  virtual absl::Status Prepare(const Rows&) { return absl::OkStatus(); }

  // Comes after each write, with empty changes if that was undone. It does not
  // throw.
  virtual void Observe(const Rows& rows, const ChangeSet& changes) = 0;
};

// All observers of one table.
class Observers {
 public:
  Observers(std::initializer_list<RowObserver*> all) : all_(all) {}

  absl::Status Prepare(const Rows& rows) const {
    for (RowObserver* observer : all_)
      CARLS_RETURN_IF_ERROR(observer->Prepare(rows));
    return absl::OkStatus();
  }

  // Then gives memory back, if most rows have gone.
  void Notify(Rows& rows, const ChangeSet& changes) const {
    for (RowObserver* observer : all_) observer->Observe(rows, changes);
    if (!rows.ShrinkIfSparse()) return;
    ChangeSet shrink;
    shrink.shrunk = true;
    Notify(rows, shrink);
    ReleaseFreedMemory();
  }

 private:
  const std::vector<RowObserver*> all_;
};

}  // namespace carls
