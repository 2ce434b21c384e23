// What all losses share: their arguments, their results and their memo.
#pragma once

#include "kernels/model/gradient.h"
#include "kernels/model/packed_arrays.h"
#include "kernels/model/positives.h"
#include "kernels/model/similarity.h"
#include "kernels/simd/vectors.h"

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

// What Reduce divides by.
inline double Divisor(Reduction reduction, const Positives& positives) {
  return reduction == Reduction::kMean
             ? std::max<size_t>(positives.unmasked.size(), 1)
             : 1;
}

// The loss of each unmasked example, reduced.
inline void Reduce(absl::Span<const float> losses, const Positives& positives,
                   LossOutputs outputs) {
  for (size_t i = 0; i < positives.examples(); ++i)
    outputs.positive_counts[i] = positives.count(i) - positives.hard_count(i);
  if (outputs.reduction != Reduction::kNone) {
    outputs.loss[0] = std::accumulate(losses.begin(), losses.end(), 0.0) /
                      Divisor(outputs.reduction, positives);
    return;
  }
  std::fill(outputs.loss.begin(), outputs.loss.end(), 0.0f);
  for (size_t i = 0; i < losses.size(); ++i)
    outputs.loss[positives.unmasked[i]] = losses[i];
}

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

inline LossMemo::Sizes MemoSizes(const LossHeader& header,
                                 const Positives& positives, size_t dim,
                                 bool bias) {
  const size_t count = positives.unmasked.size(), own = positives.keys.size();
  const size_t columns = header.columns, slots = count * header.stride();
  const bool cosine = header.cosine != 0;
  const auto sizes = [&](size_t slopes, size_t refs, size_t rows,
                         size_t own_slopes, size_t places) {
    return LossMemo::Sizes{count * dim, count, own,
                           slopes,      refs,  (cosine * own + rows) * dim,
                           own_slopes,  places};
  };
  switch (header.negatives) {
    case Negatives::kPerExample:
      return sizes(slots, slots, 0, cosine * (1 + bias) * slots, 0);
    case Negatives::kShared:
      return sizes(slots, columns, cosine * columns, 0, 0);
    case Negatives::kAllSummed:
      return sizes(columns * dim, columns, 0, 0, 0);
    case Negatives::kAllKept:
      return sizes(count, columns, columns, 0, own);
  }
  RefuseForeignMemo();
}

// Room in a call's memo for its derivatives.
class LaidOutLoss {
 public:
  LaidOutLoss(const LossCall& call, Negatives negatives, size_t columns)
      : call_(call), losses_(call.examples.positives.unmasked.size()) {
    const auto& [positives, inputs] = call.examples;
    const auto [cosine, temperature, bias] = inputs.similarity;
    const LossHeader header = {
        {},     columns,     call.outputs.reduction, negatives,
        cosine, temperature, positives.hardest};
    parts.losses = absl::MakeSpan(losses_);
    parts.stride = header.stride();
    std::tie(parts.input_gradients, parts.offset_gradients,
             parts.positive_coefficients, parts.negative_coefficients,
             parts.negatives, parts.positive_values, parts.own_coefficients,
             places) =
        LossMemo::Create(call.allocate, header, positives.lists,
                         MemoSizes(header, positives, inputs.dim, bias),
                         &header_);
  }

  // Adds the positives' shares to the gradients of these unmasked examples'
  // inputs. `rows` starts with the positives'.
  void AddPositives(const ScaledRows& rows, size_t begin, size_t end) const {
    const Positives& positives = call_.examples.positives;
    for (size_t i = begin; i < end; ++i) {
      const int32_t* start = &positives.starts[positives.unmasked[i]];
      for (int32_t p = start[0]; p < start[1]; ++p)
        simd::AddScaled(rows[p], parts.positive_coefficients[p], rows.dim,
                        &parts.input_gradients[i * rows.dim]);
    }
  }

  // Once the parts are filled in, writes the call's outputs.
  void Finish(Origin origin) const {
    header_->origin = origin;
    Reduce(losses_, call_.examples.positives, call_.outputs);
  }

  LossParts parts;
  absl::Span<RowId> places;

 private:
  const LossCall& call_;
  std::vector<float> losses_;
  LossHeader* header_;
};

}  // namespace carls
