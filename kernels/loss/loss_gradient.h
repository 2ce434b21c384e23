// The backward pass of the losses.
#pragma once

#include "absl/status/status.h"
#include "kernels/base/threads.h"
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

absl::Status SampledLossGradient(const TableOptions& options,
                                 const Backward& pass, float& offset_gradient,
                                 const Threads& threads);

}  // namespace carls
