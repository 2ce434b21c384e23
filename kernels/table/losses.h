// The forward and backward passes of a table's losses, over any store.
#ifndef CARLS_KERNELS_TABLE_LOSSES_H_
#define CARLS_KERNELS_TABLE_LOSSES_H_

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/table/memo.h"
#include "kernels/table/store.h"
#include "kernels/table/table.h"

namespace carls {

enum class Reduction { kMean, kSum, kNone };

// What the caller passes to a loss: a list of keys and a row of `inputs` for
// each example.
struct Examples {
  KeyLists positives;
  absl::Span<const float> inputs;
};

struct LossOutputs {
  // One value, or with Reduction::kNone one for each example.
  absl::Span<float> loss;
  // How many distinct positives each example has.
  absl::Span<float> positive_counts;
};

// Checks that the positives fit in the slots.
absl::Status CheckSlots(const Positives& positives, int64_t num_samples);

absl::Status SampledLoss(Table& table, Examples examples,
                         const DrawRequest& request, const Objective& objective,
                         Reduction reduction, LossOutputs outputs,
                         AllocateMemo allocate, const Threads& threads);

// What the backward pass of a draw reads and writes.
struct Backward {
  absl::string_view memo;
  absl::Span<const float> inputs;
  // The gradient of the forward pass's result.
  absl::Span<const float> upstream;
  absl::Span<float> input_gradients;
  Gradient* rows;  // Null if the table is frozen.
};

absl::Status SampledLossGradient(const TableOptions& options,
                                 const Backward& pass, float& offset_gradient,
                                 const Threads& threads);

absl::Status FullSoftmaxLoss(Table& table, Examples examples,
                             Reduction reduction, LossOutputs outputs,
                             const Threads& threads);

}  // namespace carls

#endif  // CARLS_KERNELS_TABLE_LOSSES_H_
