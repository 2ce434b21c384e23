#include "kernels/shards/pair_scores.h"

#include <vector>

#include "kernels/base/limits.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

// to[targets[i]] = Σ upstream[i] · from[sources[i]].
void Accumulate(const ScaledRows& from, absl::Span<const int32_t> sources,
                absl::Span<const int32_t> targets,
                absl::Span<const float> upstream, size_t dim,
                absl::Span<float> to) {
  std::fill(to.begin(), to.end(), 0.0f);
  for (size_t i = 0; i < upstream.size(); ++i) {
    if (upstream[i] == 0) continue;
    simd::AddScaled(from[sources[i]], upstream[i], dim, &to[targets[i] * dim]);
  }
}

}  // namespace

void Pairs::Check() const {
  CheckRange("The size of places", places.size(), examples.size(),
             examples.size());
  for (size_t i = 0; i < places.size(); ++i) {
    CheckRange("One of examples", examples[i], 0, inputs.size() / dim - 1);
    CheckRange("One of places", places[i], 0, rows.size() / dim - 1);
  }
}

void ScorePairs(const Pairs& pairs, absl::Span<float> scores,
                const Threads& threads) {
  const ScaledRows inputs(pairs.inputs, pairs.dim, pairs.similarity, threads);
  const ScaledRows rows(pairs.rows, pairs.dim, pairs.similarity.OfRows(),
                        threads);
  threads.For(scores.size(), Grain(pairs.dim), [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i)
      scores[i] = simd::Dot(inputs[pairs.examples[i]], rows[pairs.places[i]],
                            pairs.dim);
  });
}

float PairGradients(const Pairs& pairs, absl::Span<const float> upstream,
                    absl::Span<float> to_inputs, absl::Span<float> to_rows,
                    const Threads& threads) {
  const size_t dim = pairs.dim;
  const ScaledRows inputs(pairs.inputs, dim, pairs.similarity, threads);
  const ScaledRows rows(pairs.rows, dim, pairs.similarity.OfRows(), threads);
  threads.For(2, 1, [&](size_t side, size_t) {
    side == 0 ? Accumulate(rows, pairs.places, pairs.examples, upstream, dim,
                           to_inputs)
              : Accumulate(inputs, pairs.examples, pairs.places, upstream, dim,
                           to_rows);
  });
  if (pairs.similarity.cosine)
    UnscaleGradients(pairs.rows, dim, pairs.similarity.OfRows(), to_rows,
                     threads);
  return UnscaleGradients(pairs.inputs, dim, pairs.similarity, to_inputs,
                          threads);
}

}  // namespace carls
