// Scores with rows that a lookup has read from a shard, and their gradients.
#pragma once

#include "kernels/loss/losses.h"

namespace carls {

// Where the gradients by the inputs and the rows go. The functions that take
// this return that by the temperature.
struct ScoreGradients {
  absl::Span<float> inputs, rows;
};

// Pair i is of inputs[examples[i]] and rows[places[i]].
struct Pairs {
  void Check() const;

  ScaledRows inputs;
  absl::Span<const float> rows;
  absl::Span<const int32_t> examples;
  absl::Span<const int32_t> places;
};

void ScorePairs(const Pairs& pairs, absl::Span<float> scores,
                const Threads& threads);

// An input or row that only pairs with an `upstream` of 0 use may be anything.
float PairGradients(const Pairs& pairs, absl::Span<const float> upstream,
                    ScoreGradients to, const Threads& threads);

// A shard's part of an exact loss that trains. It has a row for each of `keys`.
struct Scoring {
  Examples examples;
  Keys keys;
  absl::Span<const float> rows;
};

// Each example's log Σ exp(score) over the rows that are not its positives, or
// 0 if it is masked.
void LogSums(const Scoring& scoring, absl::Span<float> out,
             const Threads& threads);
float LogSumGradients(const Scoring& scoring, absl::Span<const float> upstream,
                      ScoreGradients to, const Threads& threads);

}  // namespace carls
