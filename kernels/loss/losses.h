// What all losses share: their arguments, their results and their memo.
#pragma once

#include "kernels/model/batch.h"
#include "kernels/model/gradient.h"
#include "kernels/model/packed_arrays.h"
#include "kernels/model/similarity.h"

namespace carls {

// What the caller passes to a loss: positives and an input for each example.
struct Examples {
  // As a store scores them.
  Batch batch() const {
    return {&positives, inputs.span(), inputs.similarity.cosine,
            inputs.similarity.bias};
  }

  const Positives& positives;
  ScaledRows inputs;
};

enum class Reduction { kMean, kSum, kNone };

struct LossOutputs {
  Reduction reduction;
  // One value, or with Reduction::kNone one for each example.
  absl::Span<float> loss;
  // How many distinct positives each example has.
  absl::Span<float> positive_counts;
};

// The loss of each unmasked example, reduced.
void Reduce(absl::Span<const float> losses, const Positives& positives,
            LossOutputs outputs);
// What Reduce divides by.
double Divisor(Reduction reduction, const Positives& positives);

// A loss that is to be differentiated.
struct LossCall {
  const Examples& examples;
  LossOutputs outputs;
  AllocateMemo allocate;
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
  // That of LossParts. For shared negatives it is an odd number of cache lines,
  // so that a column spreads over the cache's sets.
  size_t stride() const {
    return negatives == Negatives::kShared ? (CeilDiv(columns, 16) | 1) * 16
                                           : columns;
  }

  Origin origin;
  size_t columns;  // The negatives of an example.
  Reduction reduction;
  Negatives negatives;
  int32_t cosine;
  float temperature;
  size_t hardest;
};

// The arrays are those of LossParts after the losses, in their order. For a
// cosine with shared negatives, and under kAllKept, their rows follow those of
// the positives. The last array is for kAllKept alone: each positive's place
// among them.
using LossMemo = PackedArrays<LossHeader, float, float, float, float, RowRef,
                              float, float, RowId>;

LossMemo::Sizes MemoSizes(const LossHeader& header, const Positives& positives,
                          size_t dim, bool bias);

// Room in a call's memo for its derivatives.
class LaidOutLoss {
 public:
  LaidOutLoss(const LossCall& call, Negatives negatives, size_t columns);

  // Adds the positives' shares to the gradients of these unmasked examples'
  // inputs. `rows` starts with the positives'.
  void AddPositives(const ScaledRows& rows, size_t begin, size_t end) const;
  // Once the parts are filled in, writes the call's outputs.
  void Finish(Origin origin) const;

  LossParts parts;
  absl::Span<RowId> places;

 private:
  const LossCall& call_;
  std::vector<float> losses_;
  LossHeader* header_;
};

}  // namespace carls
