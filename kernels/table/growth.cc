#include "kernels/table/growth.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/table/status.h"

namespace carls {

Growth::~Growth() {
  while (rows_.size() > kept_) rows_.Remove(rows_.size() - 1);
  // A write that was refused has only touched records, but maybe many.
  if (rows_.ShrinkIfSparse()) ReleaseFreedMemory();
  share_.Resize(rows_.bytes()).IgnoreError();
}

absl::StatusOr<Buffer<RowId>> Growth::FindOrAdd(Keys keys,
                                                const Threads& threads) {
  Buffer<RowId> found = rows_.Find(keys, threads);
  const size_t before = rows_.size();
  // A record and a place in the index, and a copy of a key that is long.
  double key_bytes = 0;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (found[i] == kNoRow && keys[i] != options_.padding_key)
      key_bytes += Rows::kRowOverhead + keys[i].size();
  }
  CARLS_RETURN_IF_ERROR(CheckGrowth(key_bytes, "Adding these keys"));
  rows_.AppendMissing(keys, options_.padding_key, found.data());
  // The new rows' values and slots are untouched yet, and cost nothing so far.
  const size_t added = rows_.size() - kept_;
  CARLS_RETURN_IF_ERROR(share_.Resize(rows_.bytes()));
  CARLS_RETURN_IF_ERROR(
      CheckGrowth(4.0 * added * (rows_.dim() + rows_.slot_floats()),
                  absl::StrCat("Adding ", added, " rows")));
  threads.For(rows_.size() - before, Grain(rows_.slot_floats()),
              [&](size_t begin, size_t end) {
                for (size_t row = before + begin; row < before + end; ++row) {
                  std::fill_n(rows_.slots(row), rows_.slot_floats(),
                              options_.optimizer.initial_accumulator);
                }
              });
  return found;
}

void Growth::InitializeValues(const Threads& threads) {
  threads.For(rows_.size() - kept_, Grain(8 * rows_.dim()),
              [&](size_t begin, size_t end) {
                for (size_t row = kept_ + begin; row < kept_ + end; ++row) {
                  options_.initializer.Fill(options_.seed,
                                            rows_.ref(row).fingerprint,
                                            {rows_.values(row), rows_.dim()});
                }
              });
}

}  // namespace carls
