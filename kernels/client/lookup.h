// The forward and backward passes of a lookup that trains.
#pragma once

#include "kernels/client/client.h"
#include "kernels/model/keys.h"
#include "kernels/model/packed_arrays.h"

namespace carls {

// With `counted`, the gradient counts its keys and creates their rows.
void WriteLookupMemo(Client& table, Keys keys, bool counted, float temperature,
                     AllocateMemo allocate);

// `upstream` has a row for each key.
Gradient LookupGradient(const TableOptions& options, absl::string_view memo,
                        absl::Span<const float> upstream,
                        const Threads& threads);

}  // namespace carls
