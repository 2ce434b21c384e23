#ifndef CARLS_KERNELS_TABLE_EXACT_LOSS_H_
#define CARLS_KERNELS_TABLE_EXACT_LOSS_H_

#include "kernels/table/rows.h"
#include "kernels/table/store.h"

namespace carls {

// The softmax loss over all rows, of each unmasked example. Works tile by tile,
// so it never holds B × N scores. `positive_rows` and `positive_values` have an
// entry for each of the batch's positives, stored or not.
void ExactLoss(const Rows& rows, Batch batch,
               absl::Span<const RowId> positive_rows,
               const float* positive_values, absl::Span<float> losses,
               const Threads& threads);

}  // namespace carls

#endif  // CARLS_KERNELS_TABLE_EXACT_LOSS_H_
