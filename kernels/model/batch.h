// What a loss is computed on, and what it yields.
#pragma once

#include "kernels/model/positives.h"

namespace carls {

// A batch of examples: `inputs` is row-major, with a row for each.
struct Batch {
  const Positives* positives = nullptr;
  absl::Span<const float> inputs;
  // Whether the table's rows are scored as if they had norm 1.
  bool unit_rows = false;
  bool bias = false;  // As in Similarity.
};

// The losses of a batch's unmasked examples, and their derivatives by the
// inputs, the offset and each slot's score.
struct LossParts {
  absl::Span<float> losses;
  absl::Span<float> input_gradients;
  absl::Span<float> offset_gradients;
  absl::Span<float> positive_coefficients;
  // Row-major, `stride` to an example.
  absl::Span<float> negative_coefficients;
  size_t stride = 0;
  // A row for each column of the above if shared, else for each element.
  absl::Span<RowRef> negatives;
  // These two are empty but for PerExampleLoss with unit_rows: the positives'
  // rows, and what multiple of its own direction each negative's gradient
  // holds. With biases, the derivatives by those follow.
  absl::Span<float> positive_values = {};
  absl::Span<float> own_coefficients = {};
};

}  // namespace carls
