#include "kernels/rows/surplus.h"

#include "absl/container/flat_hash_set.h"
#include "kernels/base/limits.h"

namespace carls {

Surplus FindSurplus(Keys keys, const Rows& rows, const TableOptions& options) {
  const size_t max_size = options.max_size.value_or(kMaxRows);
  Surplus surplus;
  if (keys.size() <= max_size) return surplus;
  absl::flat_hash_set<uint64_t> seen;
  for (size_t i = keys.size(); i-- > 0;) {
    if (keys[i] == options.padding_key) continue;
    const uint64_t fingerprint = Fingerprint(keys[i]);
    if (!seen.insert(fingerprint).second || seen.size() <= max_size) continue;
    if (surplus.keys == 0) surplus.keys = i + 1;
    // One that has a row is counted when that row goes.
    surplus.evictions += rows.FindFingerprint(fingerprint) == kNoRow;
  }
  return surplus;
}

}  // namespace carls
