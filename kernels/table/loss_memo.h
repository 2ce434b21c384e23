// What a sampled loss leaves for its backward pass.
#ifndef CARLS_KERNELS_TABLE_LOSS_MEMO_H_
#define CARLS_KERNELS_TABLE_LOSS_MEMO_H_

#include "kernels/table/losses.h"
#include "kernels/table/memo.h"

namespace carls {

struct LossHeader {
  Origin origin;
  size_t stride;
  Reduction reduction;
  int32_t shared;
  int32_t cosine;
  float temperature;
};

// The arrays are those of LossParts after the losses, in their order. For a
// cosine with shared negatives, their rows follow those of the positives.
using LossMemo =
    Memo<LossHeader, float, float, float, float, RowRef, float, float>;

}  // namespace carls

#endif  // CARLS_KERNELS_TABLE_LOSS_MEMO_H_
