// The scores of chosen inputs with chosen rows, for rows that are at hand.
#pragma once

#include "kernels/model/similarity.h"

namespace carls {

// Pair i is of inputs[examples[i]] and rows[places[i]].
struct Pairs {
  void Check() const;

  size_t dim;
  absl::Span<const float> inputs;
  absl::Span<const float> rows;
  absl::Span<const int32_t> examples;
  absl::Span<const int32_t> places;
  Similarity similarity;
};

void ScorePairs(const Pairs& pairs, absl::Span<float> scores,
                const Threads& threads);

// Returns the gradient by the temperature. An input or row that only pairs with
// an `upstream` of 0 use may be anything.
float PairGradients(const Pairs& pairs, absl::Span<const float> upstream,
                    absl::Span<float> to_inputs, absl::Span<float> to_rows,
                    const Threads& threads);

}  // namespace carls
