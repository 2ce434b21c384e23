// A shard's part of an exact loss that trains.
#pragma once

#include "kernels/model/positives.h"
#include "kernels/model/similarity.h"

namespace carls {

// `inputs` has a row for each example, and `rows` one for each of `keys`.
struct Scoring {
  const Positives& positives;
  absl::Span<const float> inputs;
  Keys keys;
  absl::Span<const float> rows;
  size_t dim;
  Similarity similarity;
};

// Each example's log Σ exp(score) over the rows that are not its positives, or
// 0 if it is masked.
void LogSums(const Scoring& scoring, absl::Span<float> out,
             const Threads& threads);

// Returns the gradient by the temperature.
float LogSumGradients(const Scoring& scoring, absl::Span<const float> upstream,
                      absl::Span<float> to_inputs, absl::Span<float> to_rows,
                      const Threads& threads);

}  // namespace carls
