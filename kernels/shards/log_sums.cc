#include "kernels/shards/log_sums.h"

#include "absl/container/flat_hash_map.h"
#include "kernels/loss/sweep.h"

namespace carls {
namespace {

std::vector<RowId> PlacesOfPositives(const Scoring& scoring) {
  absl::flat_hash_map<Key, RowId> found;
  for (Key key : scoring.positives.keys) found[key] = kNoRow;
  for (size_t row = 0; row < scoring.keys.size(); ++row) {
    if (const auto entry = found.find(scoring.keys[row]); entry != found.end())
      entry->second = row;
  }
  std::vector<RowId> places;
  for (Key key : scoring.positives.keys) places.push_back(found[key]);
  return places;
}

void SweepScaled(const Scoring& scoring, absl::Span<float> to_inputs,
                 absl::Span<float> to_rows, SoftmaxFactor factor,
                 const Threads& threads) {
  const ScaledRows inputs(scoring.inputs, scoring.dim, scoring.similarity,
                          threads);
  const ScaledRows rows(scoring.rows, scoring.dim, scoring.similarity.OfRows(),
                        threads);
  Run({scoring.positives, PlacesOfPositives(scoring), inputs.span(),
       rows.span(), scoring.dim, to_inputs, to_rows},
      factor, threads);
}

}  // namespace

void LogSums(const Scoring& scoring, absl::Span<float> out,
             const Threads& threads) {
  std::fill(out.begin(), out.end(), 0.0f);
  SweepScaled(
      scoring, {}, {},
      [&](size_t i, simd::ExpSum sum) {
        out[scoring.positives.unmasked[i]] = sum.shift + std::log(sum.sum);
        return 0.0f;
      },
      threads);
}

float LogSumGradients(const Scoring& scoring, absl::Span<const float> upstream,
                      absl::Span<float> to_inputs, absl::Span<float> to_rows,
                      const Threads& threads) {
  const size_t dim = scoring.dim;
  const auto& unmasked = scoring.positives.unmasked;
  const Buffer<float> to_unmasked(unmasked.size() * dim);
  SweepScaled(
      scoring, to_unmasked.span(), to_rows,
      [&](size_t i, simd::ExpSum sum) -> float {
        return sum.sum == 0 ? 0 : upstream[unmasked[i]] / sum.sum;
      },
      threads);
  if (scoring.similarity.cosine)
    UnscaleGradients(scoring.rows, dim, scoring.similarity.OfRows(), to_rows,
                     threads);

  std::fill(to_inputs.begin(), to_inputs.end(), 0.0f);
  for (size_t i = 0; i < unmasked.size(); ++i)
    std::copy_n(&to_unmasked[i * dim], dim, &to_inputs[unmasked[i] * dim]);
  return UnscaleGradients(scoring.inputs, dim, scoring.similarity, to_inputs,
                          threads);
}

}  // namespace carls
