#pragma once

#include <cstdint>

#include "kernels/model/keys.h"
#include "kernels/model/options.h"
#include "kernels/rows/rows.h"

namespace carls {

// The keys at the start of a write that its later keys would evict under
// max_size. Leaving them out gives the same table, and makes no rows for them.
struct Surplus {
  size_t keys = 0;
  // How many rows they would have had and lost.
  int64_t evictions = 0;
};

Surplus FindSurplus(Keys keys, const Rows& rows, const TableOptions& options);

}  // namespace carls
