// Scores with a shard's rows, and the losses and best keys of all shards'.
#pragma once

#include "kernels/base/threads.h"
#include "kernels/loss/example_loss.h"
#include "kernels/loss/losses.h"
#include "kernels/model/options.h"
#include "kernels/model/positives.h"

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

// Merges the shards' results of a search. `keys` and `ranks` hold, shard after
// shard, `k` entries for each query, best first. Writes the places of each
// query's best `k`: the highest ranks, of equals the smaller key, padding last.
void MergeBest(const TableOptions& options, Keys keys,
               absl::Span<const double> ranks, size_t k,
               absl::Span<int64_t> places, const Threads& threads);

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
