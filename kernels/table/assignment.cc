#include "kernels/table/assignment.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "kernels/simd/vectors.h"
#include "kernels/table/limits.h"
#include "kernels/table/status.h"

namespace carls {

absl::StatusOr<float> FiniteMagnitude(absl::string_view name,
                                      absl::Span<const float> values,
                                      size_t width) {
  const float largest = simd::MaxAbs(values.data(), values.size());
  if (std::isfinite(largest)) return largest;
  const auto bad = std::find_if(values.begin(), values.end(),
                                [](float x) { return !std::isfinite(x); });
  return absl::InvalidArgumentError(
      absl::StrCat(name, " holds ", *bad, " in row ",
                   (bad - values.begin()) / width, ", but must be finite."));
}

absl::StatusOr<Magnitudes> CheckAssignment(const Assignment& assignment,
                                           const TableOptions& options) {
  for (int64_t count : assignment.counts)
    CARLS_RETURN_IF_ERROR(CheckRange("One of counts", count, 0, kLargestCount));
  const int64_t all = options.optimizer.SlotFloats(options.dim);
  const int64_t width = assignment.slot_width();
  CARLS_RETURN_IF_ERROR(CheckRange("The width of slots", width, 0, all));
  CARLS_RETURN_IF_ERROR(
      CheckRange("first_slot", assignment.first_slot, 0, all - width));
  const int64_t first_square =
      all - options.optimizer.SquareFloats(options.dim);
  for (size_t i = 0; i < assignment.slots.size(); ++i) {
    if (assignment.slots[i] < 0 &&
        assignment.first_slot + static_cast<int64_t>(i % width) >=
            first_square) {
      return absl::InvalidArgumentError(absl::StrCat(
          "slots holds ", assignment.slots[i], " in row ", i / width,
          ", but a sum of squares cannot be negative."));
    }
  }
  Magnitudes magnitudes;
  CARLS_ASSIGN_OR_RETURN(
      magnitudes.values,
      FiniteMagnitude("values", assignment.values, options.dim));
  CARLS_ASSIGN_OR_RETURN(magnitudes.slots,
                         FiniteMagnitude("slots", assignment.slots, width));
  return magnitudes;
}

void WriteAssignment(const Assignment& assignment,
                     absl::Span<const RowId> found, Rows& rows,
                     const Threads& threads) {
  const size_t dim = rows.dim();
  const size_t width = assignment.slot_width();
  // A row belongs to one task, which goes in order.
  const size_t tasks =
      std::min(threads.count(), CeilDiv(found.size(), Grain(dim)));
  threads.For(tasks, 1, [&](size_t task, size_t) {
    for (size_t i = 0; i < found.size(); ++i) {
      const RowId row = found[i];
      if (row == kNoRow || row / 256 % tasks != task) continue;
      std::copy_n(&assignment.values[i * dim], dim, rows.values(row));
      if (!assignment.counts.empty()) rows.set_count(row, assignment.counts[i]);
      if (width > 0)
        std::copy_n(&assignment.slots[i * width], width,
                    rows.slots(row) + assignment.first_slot);
    }
  });
}

}  // namespace carls
