// The forward and backward passes of a lookup that trains.
#ifndef CARLS_KERNELS_TABLE_LOOKUP_H_
#define CARLS_KERNELS_TABLE_LOOKUP_H_

#include "kernels/table/gradient.h"
#include "kernels/table/memo.h"
#include "kernels/table/table.h"

namespace carls {

// With `counted`, the gradient counts its keys and creates their rows.
absl::Status WriteLookupMemo(Table& table, Keys keys, bool counted,
                             AllocateMemo allocate, const Threads& threads);

// `upstream` has a row for each key.
absl::StatusOr<Gradient> LookupGradient(const TableOptions& options,
                                        absl::string_view memo,
                                        absl::Span<const float> upstream,
                                        const Threads& threads);

}  // namespace carls

#endif  // CARLS_KERNELS_TABLE_LOOKUP_H_
