#include "kernels/shards/scores.h"

#include "absl/container/flat_hash_map.h"
#include "kernels/loss/sweep.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

// to[targets[i]] = Σ upstream[i] · from[sources[i]].
void Accumulate(const ScaledRows& from, absl::Span<const int32_t> sources,
                absl::Span<const int32_t> targets,
                absl::Span<const float> upstream, absl::Span<float> to) {
  std::fill(to.begin(), to.end(), 0.0f);
  for (size_t i = 0; i < upstream.size(); ++i) {
    if (upstream[i] == 0) continue;
    simd::AddScaled(from[sources[i]], upstream[i], from.dim,
                    &to[targets[i] * from.dim]);
  }
}

std::vector<RowId> PlacesOfPositives(const Scoring& scoring) {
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

}  // namespace

void Pairs::Check() const {
  CheckRange("The size of places", places.size(), examples.size(),
             examples.size());
  for (size_t i = 0; i < places.size(); ++i) {
    CheckRange("One of examples", examples[i], 0,
               inputs.given.size() / inputs.dim - 1);
    CheckRange("One of places", places[i], 0, rows.size() / inputs.dim - 1);
  }
}

void ScorePairs(const Pairs& pairs, absl::Span<float> scores,
                const Threads& threads) {
  const ScaledRows rows = pairs.inputs.Match(pairs.rows, threads);
  threads.For(scores.size(), Grain(rows.dim), [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i)
      scores[i] = simd::Dot(pairs.inputs[pairs.examples[i]],
                            rows[pairs.places[i]], rows.dim);
  });
}

float PairGradients(const Pairs& pairs, absl::Span<const float> upstream,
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

void LogSums(const Scoring& scoring, absl::Span<float> out,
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

float LogSumGradients(const Scoring& scoring, absl::Span<const float> upstream,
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

}  // namespace carls
