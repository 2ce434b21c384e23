// The backward pass of the losses.
#pragma once

#include "kernels/model/gradient.h"
#include "kernels/model/options.h"

namespace carls {

// What the backward pass of a draw reads and writes.
struct Backward {
  absl::string_view memo;
  absl::Span<const float> inputs;
  // The gradient of the forward pass's result.
  absl::Span<const float> upstream;
  absl::Span<float> input_gradients;
  float& temperature_gradient;
  Gradient* rows;  // Null if the table is frozen.
};

// Returns the gradient by the offset.
float SampledLossGradient(const TableOptions& options, const Backward& pass,
                          const Threads& threads);

// As SampledLossGradient, for shared negatives, but writes the rows' gradients
// out. `to_listed_rows` has a row for each key of the examples' lists.
float FetchedRowsGradient(const TableOptions& options, Backward pass,
                          absl::Span<float> to_listed_rows,
                          absl::Span<float> to_negative_rows,
                          const Threads& threads);

}  // namespace carls
