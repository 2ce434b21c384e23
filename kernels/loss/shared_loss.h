// The loss over negatives that a batch shares: three matrix products and one
// exponential. A row drawn several times takes one column.
#pragma once

#include "kernels/base/packed_matrix.h"
#include "kernels/loss/example_loss.h"
#include "kernels/loss/losses.h"
#include "kernels/model/draw.h"
#include "kernels/simd/matrix.h"
#include "kernels/simd/vectors.h"

namespace carls {

// Rows of a product for one task: few enough that their results stay in cache,
// and enough to be worth a thread.
inline size_t RowGrain(size_t depth, size_t columns) {
  return RoundUp(Grain(depth * columns / 32), simd::kRowTile);
}

// `sample` was drawn for the call's positives, and has its values.
inline void SharedLoss(const Sample& sample, Origin origin,
                       const LossCall& call, const DrawRequest& request,
                       const Objective& objective, const Threads& threads) {
  const Positives& positives = call.examples.positives;
  const ScaledRows& inputs = call.examples.inputs;
  const size_t columns = sample.negatives.size(), dim = inputs.dim;
  // The negatives are packed twice, and for a cosine scaled and kept too.
  CheckMemory((inputs.similarity.cosine ? 16.0 : 8.0) * columns * dim,
              "This loss");
  const ExampleLoss loss(objective, request.sampler.redraws(),
                         request.num_samples, sample.table_size);
  const LaidOutLoss memo(call, Negatives::kShared, columns);
  const LossParts& parts = memo.parts;
  std::copy_n(sample.values.begin(), parts.positive_values.size(),
              parts.positive_values.begin());
  std::copy_n(sample.negatives.begin(), columns, parts.negatives.begin());
  std::vector<float> multiplicities(columns), biases(columns);
  for (size_t i = 0; i < sample.width && sample.slots[i] != Sample::kVoid;
       ++i) {
    multiplicities[sample.slots[i]] += 1;
    biases[sample.slots[i]] = sample.log_counts[i];
  }
  for (size_t i = 0; i < columns; ++i)
    biases[i] = loss.Bias(biases[i], multiplicities[i]);
  std::vector<float> hits;
  for (int32_t twin : sample.positive_places)
    hits.push_back(twin == Sample::kVoid ? 0 : multiplicities[twin]);

  const ScaledRows rows = inputs.Match(sample.values.span(), threads);
  const float* negatives = rows[positives.keys.size()];
  const auto by_column =
      PackedMatrix::TransposeOf(negatives, columns, dim, threads);
  const auto by_row = PackedMatrix::Of(negatives, columns, dim, threads);

  threads.For(
      positives.unmasked.size(), RowGrain(dim, columns),
      [&](size_t begin, size_t end) {
        const size_t count = end - begin;
        float* coefficients =
            &parts.negative_coefficients[begin * parts.stride];
        // Until the second product, the inputs' gradients hold the inputs.
        float* input_gradients = &parts.input_gradients[begin * dim];
        for (size_t i = 0; i < count; ++i) {
          std::copy_n(inputs[positives.unmasked[begin + i]], dim,
                      input_gradients + i * dim);
        }
        simd::Multiply({input_gradients, count, dim, 1}, by_column.panels(),
                       {coefficients, parts.stride});

        for (size_t i = 0; i < count; ++i) {
          const size_t example = positives.unmasked[begin + i];
          const size_t first = positives.starts[example];
          const auto listed =
              positives.Of(example, parts.positive_coefficients);
          const absl::Span<float> drawn(coefficients + i * parts.stride,
                                        columns);
          for (size_t p = 0; p < listed.size(); ++p) {
            listed[p] =
                simd::Dot(input_gradients + i * dim, rows[first + p], dim);
            const int32_t twin = sample.positive_places[first + p];
            if (twin != Sample::kVoid) drawn[twin] = kVoidScore;
          }
          const auto [own, hardest] = positives.Split(example, listed);
          const ExampleLoss::Result result = loss.Differentiate(
              {own, &sample.positive_log_counts[first], hardest, drawn,
               biases.data(), multiplicities.data(), &hits[first]});
          parts.losses[begin + i] = result.loss;
          parts.offset_gradients[begin + i] = result.offset_gradient;
        }

        simd::Multiply({coefficients, count, parts.stride, 1}, by_row.panels(),
                       {input_gradients, dim});
        memo.AddPositives(rows, begin, end);
      });
  memo.Finish(origin);
}

// gradients = coefficientsᵀ · inputs, a row for each of the header's columns.
inline void SharedNegativeGradients(const LossHeader& header,
                                    const float* coefficients,
                                    const float* inputs, size_t examples,
                                    size_t dim, float* gradients,
                                    const Threads& threads) {
  const auto packed = PackedMatrix::Of(inputs, examples, dim, threads);
  threads.For(
      header.columns, RowGrain(examples, dim), [&](size_t begin, size_t end) {
        simd::Multiply({coefficients + begin, end - begin, 1, header.stride()},
                       packed.panels(), {gradients + begin * dim, dim});
      });
}

}  // namespace carls
