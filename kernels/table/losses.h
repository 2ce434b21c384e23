// The forward passes of a table's losses, over any store.
#ifndef CARLS_KERNELS_TABLE_LOSSES_H_
#define CARLS_KERNELS_TABLE_LOSSES_H_

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/table/memo.h"
#include "kernels/table/similarity.h"
#include "kernels/table/store.h"
#include "kernels/table/table.h"

namespace carls {

enum class Reduction { kMean, kSum, kNone };

// What the caller passes to a loss: a list of keys and a row of `inputs` for
// each example.
struct Examples {
  KeyLists positives;
  absl::Span<const float> inputs;
  Similarity similarity;
};

struct LossOutputs {
  // One value, or with Reduction::kNone one for each example.
  absl::Span<float> loss;
  // How many distinct positives each example has.
  absl::Span<float> positive_counts;
};

// Checks that the positives fit in the slots.
absl::Status CheckSlots(const Positives& positives, int64_t num_samples);

// The loss of each unmasked example, reduced.
void Reduce(absl::Span<const float> losses, const Positives& positives,
            Reduction reduction, LossOutputs outputs);
// What Reduce divides by.
double Divisor(Reduction reduction, const Positives& positives);

// A sampled loss, but for where its rows come from.
struct LossCall {
  Examples examples;
  DrawRequest request;
  Objective objective;
  Reduction reduction;
  LossOutputs outputs;
  AllocateMemo allocate;
};

absl::Status SampledLoss(Table& table, const LossCall& call,
                         const Threads& threads);
// With shared negatives that were drawn already, for these `positives`.
absl::Status LossOfSample(const Sample& sample, const Positives& positives,
                          size_t dim, Origin origin, const LossCall& call,
                          const Threads& threads);

absl::Status FullSoftmaxLoss(Table& table, Examples examples,
                             Reduction reduction, LossOutputs outputs,
                             const Threads& threads);

}  // namespace carls

#endif  // CARLS_KERNELS_TABLE_LOSSES_H_
