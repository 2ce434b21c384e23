// The losses, from scores that the shards have computed.
#pragma once

#include "kernels/loss/example_loss.h"
#include "kernels/loss/losses.h"
#include "kernels/model/positives.h"

namespace carls {

// The scores are replaced by the reduced loss's derivatives. All but the
// positives' arrays have as much for each example, masked or not.
struct BatchScores {
  absl::Span<float> positives;
  absl::Span<const float> positive_log_counts;
  absl::Span<float> negatives;  // kVoidScore in a void slot.
  absl::Span<const float> negative_log_counts;
  absl::Span<float> offset_gradients;
};

void LossOfScores(const BatchScores& scores, const Positives& positives,
                  const ExampleLoss& loss, LossOutputs outputs);

}  // namespace carls
