#include "kernels/rows/growth.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "kernels/model/change_set.h"
#include "kernels/rows/row_storage.h"

namespace carls {
namespace {

// Appending rows maps their memory, so a huge write is checked before that.
absl::Status CheckBeforeMapping(Keys keys, absl::Span<const RowId> found,
                                size_t missing, const TableOptions& options) {
  constexpr double kHuge = 256 << 20;
  const double row_bytes = options.RowBytes();
  if (missing * row_bytes < kHuge || CheckGrowth(missing * row_bytes, "").ok())
    return absl::OkStatus();
  // They may be a few keys, many times.
  std::vector<uint64_t> fingerprints;
  fingerprints.reserve(missing);
  for (size_t i = 0; i < keys.size(); ++i) {
    if (found[i] == kNoRow && keys[i] != options.padding_key)
      fingerprints.push_back(Fingerprint(keys[i]));
  }
  std::sort(fingerprints.begin(), fingerprints.end());
  const size_t added = std::unique(fingerprints.begin(), fingerprints.end()) -
                       fingerprints.begin();
  return CheckGrowth(added * row_bytes,
                     absl::StrCat("Adding ", added, " rows"));
}

}  // namespace

void Growth::Close() {
  closed_ = true;
  if (rows_.size() <= kept_) return;
  while (rows_.size() > kept_) {
    RemovedRow last = {rows_.size() - 1};
    rows_.Remove({&last, 1});
  }
  observers_.Notify(rows_, {});
}

absl::StatusOr<Buffer<RowId>> Growth::FindOrAdd(Keys keys,
                                                const Threads& threads,
                                                const KnownRows& known) {
  Buffer<RowId> found = rows_.Find(keys, known, threads);
  const size_t before = rows_.size();
  // A record and a place in the index, and a copy of a key that is long.
  double key_bytes = 0;
  size_t missing = 0;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (found[i] != kNoRow || keys[i] == options_.padding_key) continue;
    key_bytes += Rows::kRowOverhead + keys[i].size();
    ++missing;
  }
  if (closed_) {
    turned_away_ += missing;
    return found;
  }
  CARLS_RETURN_IF_ERROR(CheckGrowth(key_bytes, "Adding these keys"));
  CARLS_RETURN_IF_ERROR(
      CheckBeforeMapping(keys, found.span(), missing, options_));
  if (missing > 0)
    rows_.AppendMissing(keys, options_.padding_key, found.data());
  // The new rows' values and state are untouched yet, and cost nothing so far.
  const size_t added = rows_.size() - kept_;
  CARLS_RETURN_IF_ERROR(observers_.Prepare(rows_));
  CARLS_RETURN_IF_ERROR(CheckGrowth(1.0 * added * options_.RowBytes(),
                                    absl::StrCat("Adding ", added, " rows")));
  threads.For(rows_.size() - before, Grain(rows_.state_floats()),
              [&](size_t begin, size_t end) {
                for (size_t row = before + begin; row < before + end; ++row) {
                  rows_.storage().ResetState(row, options_.optimizer);
                }
              });
  return found;
}

void Growth::InitializeValues(const Threads& threads) {
  threads.For(rows_.size() - kept_, Grain(8 * rows_.dim()),
              [&](size_t begin, size_t end) {
                const Buffer<float> values(rows_.dim());
                for (size_t row = kept_ + begin; row < kept_ + end; ++row) {
                  options_.initializer.Fill(
                      options_.seed, rows_.ref(row).fingerprint, values.span());
                  rows_.storage().Write(RowStorage::kValues, row,
                                        values.span());
                }
              });
}

}  // namespace carls
