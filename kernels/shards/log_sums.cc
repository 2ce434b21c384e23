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

void SweepScaled(const Scoring& scoring, const ScaledRows& inputs,
                 absl::Span<float> to_inputs, absl::Span<float> to_rows,
                 SoftmaxFactor factor, const Threads& threads) {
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
      scoring, {scoring.inputs, scoring.dim, scoring.similarity, threads}, {},
      {},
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
  const ScaledRows inputs(scoring.inputs, dim, scoring.similarity, threads);
  const Buffer<float> to_unmasked(unmasked.size() * dim);
  SweepScaled(
      scoring, inputs, to_unmasked.span(), to_rows,
      [&](size_t i, simd::ExpSum sum) -> float {
        return sum.sum == 0 ? 0 : upstream[unmasked[i]] / sum.sum;
      },
      threads);
  UnscaleGradients(scoring.rows, dim, scoring.similarity.OfRows(), to_rows,
                   threads);

  std::fill(to_inputs.begin(), to_inputs.end(), 0.0f);
  double to_temperature = 0;
  for (size_t i = 0; i < unmasked.size(); ++i) {
    const size_t at = unmasked[i] * dim;
    std::copy_n(&to_unmasked[i * dim], dim, &to_inputs[at]);
    to_temperature +=
        UnscaleInputGradient(&scoring.inputs[at], inputs[unmasked[i]], dim,
                             scoring.similarity, &to_inputs[at]);
  }
  return to_temperature;
}

}  // namespace carls
