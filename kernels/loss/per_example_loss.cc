#include "kernels/loss/per_example_loss.h"

#include <algorithm>
#include <vector>

#include "kernels/model/keys.h"
#include "kernels/model/positives.h"
#include "kernels/rows/row_storage.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

// The norms of one example's rows, in a cosine.
class RowNorms {
 public:
  explicit RowNorms(size_t width) : inverses_(width), scores_(width) {}

  // As simd::Dots, over the rows' norms.
  void Score(const float* input, const float* const* rows, size_t count,
             size_t known, size_t dim, float* scores) {
    simd::DotsAndSquares(input, rows, count, known, dim, scores,
                         inverses_.data());
    for (size_t i = 0; i < count; ++i) {
      inverses_[i] = simd::InverseNorm(rows[i], dim, inverses_[i]);
      scores_[i] = scores[i] *= inverses_[i];
    }
  }

  // Turns the derivatives by the scores into those by the dot products. From
  // row `first` on, also writes the multiple of its direction, or of itself,
  // that each row receives.
  void Differentiate(absl::Span<float> slopes, size_t first, bool of_direction,
                     absl::Span<float> own) const {
    for (size_t i = 0; i < slopes.size(); ++i) slopes[i] *= inverses_[i];
    for (size_t i = first; i < slopes.size(); ++i)
      own[i - first] =
          -slopes[i] * scores_[i] * (of_direction ? 1 : inverses_[i]);
    std::fill(own.begin() + (slopes.size() - first), own.end(), 0.0f);
  }

 private:
  std::vector<float> inverses_, scores_;
};

}  // namespace

void PerExampleLoss(const Rows& rows, const Draw& draw,
                    const float* positive_values, const ExampleLoss& loss,
                    Batch batch, const LossParts& parts,
                    const Threads& threads) {
  const Positives& positives = *batch.positives;
  const size_t dim = rows.dim();
  const size_t width = draw.width;
  std::copy_n(positive_values, parts.positive_values.size(),
              parts.positive_values.begin());
  threads.For(
      positives.unmasked.size(), Grain(width * (dim + 16) / 4),
      [&](size_t begin, size_t end) {
        // The rows of all these examples' slots, so that prefetching runs on
        // from one example into the next.
        std::vector<const float*> slots;
        std::vector<size_t> ends;
        const RowStorage::Reader reader(rows.storage());
        slots.reserve((end - begin) * width);
        for (size_t i = begin; i < end; ++i) {
          const size_t example = positives.unmasked[i];
          for (int32_t p = positives.starts[example];
               p < positives.starts[example + 1]; ++p) {
            slots.push_back(positive_values + p * dim);
          }
          for (RowId row : draw.rows.span().subspan(example * width, width)) {
            if (row == kNoRow) break;
            rows.PrefetchRecord(row);
            slots.push_back(reader.Row(row));
          }
          ends.push_back(slots.size());
        }

        std::vector<float> scores(width), biases(width);
        const std::vector<float> ones(width, 1);
        RowNorms norms(batch.unit_rows ? width : 0);
        size_t start = 0;
        for (size_t i = begin; i < end; start = ends[i++ - begin]) {
          const size_t example = positives.unmasked[i];
          const size_t first = positives.starts[example];
          const size_t own = positives.count(example);
          const size_t filled = ends[i - begin] - start;
          const size_t negatives = filled - own;
          const float* input = &batch.inputs[example * dim];
          const size_t known = slots.size() - start;
          if (batch.unit_rows) {
            norms.Score(input, &slots[start], filled, known, dim,
                        scores.data());
          } else {
            simd::Dots(input, &slots[start], filled, known, dim, scores.data());
          }
          RowRef* refs = &parts.negatives[i * width];
          for (size_t n = 0; n < negatives; ++n) {
            biases[n] = loss.Bias(draw.log_counts[example * width + n]);
            refs[n] = rows.ref(draw.rows[example * width + n]);
          }
          std::fill(refs + negatives, refs + width, kNoRowRef);

          const ExampleLoss::Result result =
              loss.Differentiate({{scores.data(), own},
                                  &draw.positive_log_counts[first],
                                  {scores.data() + own, negatives},
                                  biases.data(),
                                  ones.data()});
          parts.losses[i] = result.loss;
          parts.offset_gradients[i] = result.offset_gradient;
          std::copy_n(scores.data(), own, &parts.positive_coefficients[first]);
          if (batch.unit_rows)
            norms.Differentiate(
                {scores.data(), filled}, own, batch.own_directions,
                parts.own_coefficients.subspan(i * width, width));
          simd::WeightedSum(&slots[start], scores.data(), filled, dim,
                            &parts.input_gradients[i * dim]);
          float* coefficients = &parts.negative_coefficients[i * width];
          std::fill(std::copy_n(scores.data() + own, negatives, coefficients),
                    coefficients + width, 0.0f);
        }
      });
}

}  // namespace carls
