// Scores with a shard's rows, and the losses and best keys of all shards'.
#pragma once

#include "absl/container/flat_hash_map.h"
#include "kernels/base/threads.h"
#include "kernels/loss/exact_loss.h"
#include "kernels/loss/example_loss.h"
#include "kernels/loss/losses.h"
#include "kernels/model/options.h"
#include "kernels/model/positives.h"
#include "kernels/simd/vectors.h"

namespace carls {

// to[targets[i]] = Σ upstream[i] · from[sources[i]].
inline void Accumulate(const ScaledRows& from,
                       absl::Span<const int32_t> sources,
                       absl::Span<const int32_t> targets,
                       absl::Span<const float> upstream, absl::Span<float> to) {
  std::fill(to.begin(), to.end(), 0.0f);
  for (size_t i = 0; i < upstream.size(); ++i) {
    if (upstream[i] == 0) continue;
    simd::AddScaled(from[sources[i]], upstream[i], from.dim,
                    &to[targets[i] * from.dim]);
  }
}

// Where the gradients by the inputs and the rows go. The functions that take
// this return that by the temperature.
struct ScoreGradients {
  absl::Span<float> inputs, rows;
};

// Pair i is of inputs[examples[i]] and rows[places[i]].
struct Pairs {
  void Check() const {
    CheckRange("The size of places", places.size(), examples.size(),
               examples.size());
    for (size_t i = 0; i < places.size(); ++i) {
      CheckRange("One of examples", examples[i], 0,
                 inputs.given.size() / inputs.dim - 1);
      CheckRange("One of places", places[i], 0, rows.size() / inputs.dim - 1);
    }
  }

  ScaledRows inputs;
  absl::Span<const float> rows;
  absl::Span<const int32_t> examples;
  absl::Span<const int32_t> places;
};

inline void ScorePairs(const Pairs& pairs, absl::Span<float> scores,
                       const Threads& threads) {
  const ScaledRows rows = pairs.inputs.Match(pairs.rows, threads);
  threads.For(scores.size(), Grain(rows.dim), [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i)
      scores[i] = simd::Dot(pairs.inputs[pairs.examples[i]],
                            rows[pairs.places[i]], rows.dim);
  });
}

// An input or row that only pairs with an `upstream` of 0 use may be anything.
inline float PairGradients(const Pairs& pairs, absl::Span<const float> upstream,
                           ScoreGradients to, const Threads& threads) {
  const ScaledRows rows = pairs.inputs.Match(pairs.rows, threads);
  threads.For(2, 1, [&](size_t side, size_t) {
    side == 0
        ? Accumulate(rows, pairs.places, pairs.examples, upstream, to.inputs)
        : Accumulate(pairs.inputs, pairs.examples, pairs.places, upstream,
                     to.rows);
  });
  if (rows.similarity.cosine) rows.Unscale(to.rows, threads);
  return pairs.inputs.Unscale(to.inputs, threads);
}

// A shard's part of an exact loss that trains. It has a row for each of `keys`.
struct Scoring {
  Examples examples;
  Keys keys;
  absl::Span<const float> rows;
};

inline std::vector<RowId> PlacesOfPositives(const Scoring& scoring) {
  absl::flat_hash_map<Key, RowId> found;
  for (Key key : scoring.examples.positives.keys) found[key] = kNoRow;
  for (size_t row = 0; row < scoring.keys.size(); ++row) {
    if (const auto entry = found.find(scoring.keys[row]); entry != found.end())
      entry->second = row;
  }
  std::vector<RowId> places;
  for (Key key : scoring.examples.positives.keys) places.push_back(found[key]);
  return places;
}

// Each example's log Σ exp(score) over the rows that are not its positives, or
// 0 if it is masked.
inline void LogSums(const Scoring& scoring, absl::Span<float> out,
                    const Threads& threads) {
  const Examples& examples = scoring.examples;
  const ScaledRows rows = examples.inputs.Match(scoring.rows, threads);
  std::fill(out.begin(), out.end(), 0.0f);
  const auto note = [&](size_t i, simd::ExpSum sum) {
    out[examples.positives.unmasked[i]] = sum.shift + std::log(sum.sum);
    return 0.0f;
  };
  Run({examples, PlacesOfPositives(scoring), rows.span(), {}, {}}, note,
      threads);
}

inline float LogSumGradients(const Scoring& scoring,
                             absl::Span<const float> upstream,
                             ScoreGradients to, const Threads& threads) {
  const Examples& examples = scoring.examples;
  const ScaledRows rows = examples.inputs.Match(scoring.rows, threads);
  const size_t dim = rows.dim;
  const auto& unmasked = examples.positives.unmasked;
  const Buffer<float> to_unmasked(unmasked.size() * dim);
  const auto factor = [&](size_t i, simd::ExpSum sum) -> float {
    return sum.sum == 0 ? 0 : upstream[unmasked[i]] / sum.sum;
  };
  Run({examples, PlacesOfPositives(scoring), rows.span(), to_unmasked.span(),
       to.rows},
      factor, threads);
  if (rows.similarity.cosine) rows.Unscale(to.rows, threads);

  std::fill(to.inputs.begin(), to.inputs.end(), 0.0f);
  for (size_t i = 0; i < unmasked.size(); ++i)
    std::copy_n(&to_unmasked[i * dim], dim, &to.inputs[unmasked[i] * dim]);
  return examples.inputs.Unscale(to.inputs, threads);
}

// Merges the shards' results of a search. `keys` and `ranks` hold, shard after
// shard, `k` entries for each query, best first. Writes the places of each
// query's best `k`: the highest ranks, of equals the smaller key, padding last.
inline void MergeBest(const TableOptions& options, Keys keys,
                      absl::Span<const double> ranks, size_t k,
                      absl::Span<int64_t> places, const Threads& threads) {
  const auto better = [&](size_t a, size_t b) {
    if (ranks[a] != ranks[b]) return ranks[a] > ranks[b];
    return keys[a] != options.padding_key &&
           (keys[b] == options.padding_key ||
            KeyLess(options.key_type, keys[a], keys[b]));
  };
  threads.For(places.size() / k, Grain(16 * k), [&](size_t begin, size_t end) {
    std::vector<size_t> heads(keys.size() / places.size());
    for (size_t query = begin; query < end; ++query) {
      for (size_t shard = 0; shard < heads.size(); ++shard)
        heads[shard] = shard * places.size() + query * k;
      for (int64_t& place : places.subspan(query * k, k))
        place = (*std::min_element(heads.begin(), heads.end(), better))++;
    }
  });
}

// The scores are replaced by the reduced loss's derivatives. All but the
// positives' arrays have as much for each example, masked or not.
struct BatchScores {
  absl::Span<float> positives;
  absl::Span<const float> positive_log_counts;
  absl::Span<float> negatives;  // kVoidScore in a void slot.
  absl::Span<const float> negative_log_counts;
  absl::Span<float> offset_gradients;
};

inline void LossOfScores(const BatchScores& scores, const Positives& positives,
                         const ExampleLoss& loss, LossOutputs outputs) {
  const size_t width =
      scores.negatives.size() / std::max<size_t>(positives.examples(), 1);
  const float share = 1 / Divisor(outputs.reduction, positives);
  const std::vector<float> ones(width, 1);
  std::vector<float> losses, biases(width);
  for (size_t example = 0; example < positives.examples(); ++example) {
    const auto negatives = scores.negatives.subspan(example * width, width);
    const auto listed = positives.Of(example, scores.positives);
    if (listed.empty()) {
      std::fill(negatives.begin(), negatives.end(), 0.0f);
      scores.offset_gradients[example] = 0;
      continue;
    }
    for (size_t i = 0; i < width; ++i)
      biases[i] = loss.Bias(scores.negative_log_counts[example * width + i]);
    const auto [own, hardest] = positives.Split(example, listed);
    const ExampleLoss::Result result = loss.Differentiate(
        {own, &scores.positive_log_counts[positives.starts[example]], hardest,
         negatives, biases.data(), ones.data()});
    losses.push_back(result.loss);
    scores.offset_gradients[example] = result.offset_gradient * share;
    for (auto slopes : {listed, negatives})
      simd::Scale(slopes.data(), share, slopes.size(), slopes.data());
  }
  Reduce(losses, positives, outputs);
}

}  // namespace carls
