// The parts of a sampled loss that need no table.
#pragma once

#include "kernels/model/batch.h"
#include "kernels/model/draw.h"
#include "kernels/model/gradient.h"
#include "kernels/model/options.h"
#include "kernels/model/packed_arrays.h"
#include "kernels/model/positives.h"
#include "kernels/model/similarity.h"

namespace carls {

enum class Reduction { kMean, kSum, kNone };

// What the caller passes to a loss: a list of keys and a row of `inputs` for
// each example.
struct Examples {
  KeyLists positives;
  absl::Span<const float> inputs;
  Similarity similarity;
  size_t hardest = 0;  // See Positives.
};

struct LossOutputs {
  // One value, or with Reduction::kNone one for each example.
  absl::Span<float> loss;
  // How many distinct positives each example has.
  absl::Span<float> positive_counts;
};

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

// The batch as a store scores it.
class ScaledBatch {
 public:
  ScaledBatch(Examples examples, const Positives& positives, size_t dim,
              const Threads& threads)
      : inputs_(examples.inputs, dim, examples.similarity, threads),
        batch_{&positives, inputs_.span(), examples.similarity.cosine,
               examples.similarity.bias} {}

  Batch batch() const { return batch_; }

 private:
  const ScaledRows inputs_;
  const Batch batch_;
};

// What a loss took for negatives, and so what its memo holds of them.
enum class Negatives : int32_t {
  kPerExample,
  kShared,
  // All rows. Their slopes are their gradients, if each example weighs 1.
  kAllSummed,
  // All rows, with their values. Each example's slope is the factor of its
  // softmax, so that the backward pass can score them again.
  kAllKept,
};

struct LossHeader {
  Origin origin;
  size_t stride;
  Reduction reduction;
  Negatives negatives;
  int32_t cosine;
  float temperature;
  size_t hardest = 0;
};

// The arrays are those of LossParts after the losses, in their order. For a
// cosine with shared negatives, and under kAllKept, their rows follow those of
// the positives. The last array is for kAllKept alone: each positive's place
// among them.
using LossMemo = PackedArrays<LossHeader, float, float, float, float, RowRef,
                              float, float, RowId>;

// Room in the memo for a loss's derivatives, with `columns` negatives an
// example.
LossParts LayOutLoss(const LossCall& call, const Positives& positives,
                     size_t dim, size_t columns, absl::Span<float> losses,
                     LossHeader** header);

// With shared negatives that were drawn already, for these `positives`.
void LossOfSample(const Sample& sample, const Positives& positives, size_t dim,
                  Origin origin, const LossCall& call, const Threads& threads);

}  // namespace carls
