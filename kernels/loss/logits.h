// The slots of a draw, for callers who write their own loss. The gradient is
// not known ahead, so the memo keeps the distinct rows that were read.
#pragma once

#include "kernels/loss/loss_gradient.h"
#include "kernels/loss/losses.h"
#include "kernels/model/draw.h"

namespace carls {

inline constexpr float kVoidLogit = -1e30f;

// All but the mask have num_samples entries for each example.
struct LogitsOutputs {
  float* logits;
  float* labels;
  KeySink keys;
  float* mask;
  float* log_counts;
  float* weights;  // Each slot's row; may be null.
  AllocateMemo allocate;
};

// Lays out one example's slots: their rows in sample.values, and their log c.
void PlaceSlots(const Sample& sample, const Positives& positives, bool shared,
                size_t example, absl::Span<int32_t> places, float* log_counts);

// `sample` has its keys and values.
void LogitsOfSample(const Sample& sample, Origin origin,
                    const Examples& examples, const DrawRequest& request,
                    const LogitsOutputs& outputs, const Threads& threads);

// `weights_upstream` may be empty.
void SampledLogitsGradient(const TableOptions& options, const Backward& pass,
                           absl::Span<const float> weights_upstream,
                           const Threads& threads);

}  // namespace carls
