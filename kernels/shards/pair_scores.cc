#include "kernels/shards/pair_scores.h"

#include <vector>

#include "kernels/base/limits.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

// to[targets[i]] = Σ upstream[i] · from[sources[i]]. Says which got anything.
std::vector<char> Accumulate(const ScaledRows& from,
                             absl::Span<const int32_t> sources,
                             absl::Span<const int32_t> targets,
                             absl::Span<const float> upstream, size_t dim,
                             absl::Span<float> to) {
  std::fill(to.begin(), to.end(), 0.0f);
  std::vector<char> used(to.size() / dim);
  for (size_t i = 0; i < upstream.size(); ++i) {
    if (upstream[i] == 0) continue;
    used[targets[i]] = true;
    simd::AddScaled(from[sources[i]], upstream[i], dim, &to[targets[i] * dim]);
  }
  return used;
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
    for (size_t i = begin; i < end; ++i) {
      const float* row = rows[pairs.places[i]];
      simd::Dots(inputs[pairs.examples[i]], &row, 1, 1, pairs.dim, &scores[i]);
    }
  });
}

float PairGradients(const Pairs& pairs, absl::Span<const float> upstream,
                    absl::Span<float> to_inputs, absl::Span<float> to_rows,
                    const Threads& threads) {
  const size_t dim = pairs.dim;
  const ScaledRows inputs(pairs.inputs, dim, pairs.similarity, threads);
  const ScaledRows rows(pairs.rows, dim, pairs.similarity.OfRows(), threads);
  double to_temperature = 0;
  threads.For(2, 1, [&](size_t side, size_t) {
    const std::vector<char> used =
        side == 0 ? Accumulate(rows, pairs.places, pairs.examples, upstream,
                               dim, to_inputs)
                  : Accumulate(inputs, pairs.examples, pairs.places, upstream,
                               dim, to_rows);
    for (size_t i = 0; i < used.size(); ++i) {
      if (!used[i]) continue;
      if (side == 0) {
        to_temperature +=
            UnscaleInputGradient(&pairs.inputs[i * dim], inputs[i], dim,
                                 pairs.similarity, &to_inputs[i * dim]);
      } else {
        UnscaleGradient(&pairs.rows[i * dim], dim, pairs.similarity.OfRows(),
                        &to_rows[i * dim]);
      }
    }
  });
  return to_temperature;
}

}  // namespace carls
