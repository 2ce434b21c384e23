#ifndef CARLS_KERNELS_TABLE_ASSIGNMENT_H_
#define CARLS_KERNELS_TABLE_ASSIGNMENT_H_

#include "absl/status/statusor.h"
#include "kernels/table/rows.h"
#include "kernels/table/store.h"
#include "kernels/table/update.h"

namespace carls {

// The largest magnitude in `values`, which has rows of `width`, if all are
// finite.
absl::StatusOr<float> FiniteMagnitude(absl::string_view name,
                                      absl::Span<const float> values,
                                      size_t width);

// The magnitudes of what is assigned, if a table with `options` can hold it.
absl::StatusOr<Magnitudes> CheckAssignment(const Assignment& assignment,
                                           const TableOptions& options);

// `found` has each key's row, or kNoRow. Of duplicates the last wins.
void WriteAssignment(const Assignment& assignment,
                     absl::Span<const RowId> found, Rows& rows,
                     const Threads& threads);

}  // namespace carls

#endif  // CARLS_KERNELS_TABLE_ASSIGNMENT_H_
