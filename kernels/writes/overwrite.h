#pragma once

#include "kernels/model/change_set.h"
#include "kernels/rows/rows.h"

namespace carls {

// What Rows::Overwrite will do to the order of use. See ChangeSet.
struct Rearrangement {
  std::vector<MovedRow> moved;
  std::vector<RowId> entered;
};

// Nothing unless the arguments are fit for Rows::Overwrite. `places` may go
// on with rows that stay where they are. `latest` are the entries of `places`
// that end the order of use.
std::optional<Rearrangement> PlanOverwrite(const Rows& rows, const Rows& source,
                                           absl::Span<const RowId> places,
                                           RowId size,
                                           absl::Span<const RowId> latest,
                                           const Threads& threads);

}  // namespace carls
