#include "kernels/loss/example_loss.h"

#include "absl/container/fixed_array.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

// The norms of one example's rows, in a cosine.
class RowNorms {
 public:
  RowNorms(size_t width, size_t dim)
      : inverses_(width), scores_(width), row_(dim) {}

  // As simd::Dots, over the rows' norms.
  void Score(const float* input, const simd::StoredRows& rows, size_t count,
             size_t known, float* scores) {
    simd::Dots(input, rows, count, known, scores, inverses_.data());
    for (size_t i = 0; i < count; ++i) {
      // Only then is the row read.
      if (!simd::IsModerate(std::sqrt(inverses_[i])))
        simd::Widen(rows.type, rows.rows[i], rows.dim, row_.data());
      inverses_[i] = simd::InverseNorm(row_.data(), rows.dim, inverses_[i]);
      scores_[i] = scores[i] *= inverses_[i];
    }
  }

  // Turns the derivatives by the scores into those by the dot products. From
  // row `first` on, also writes the multiple of its direction that each row
  // receives.
  void Differentiate(absl::Span<float> slopes, size_t first,
                     absl::Span<float> own) const {
    for (size_t i = 0; i < slopes.size(); ++i) slopes[i] *= inverses_[i];
    for (size_t i = first; i < slopes.size(); ++i)
      own[i - first] = -slopes[i] * scores_[i];
    std::fill(own.begin() + (slopes.size() - first), own.end(), 0.0f);
  }

 private:
  std::vector<float> inverses_, scores_, row_;
};

}  // namespace

ExampleLoss::ExampleLoss(const Objective& objective, Redraws redraws,
                         size_t num_samples, int64_t table_size)
    : objective_(objective),
      redraws_(redraws),
      num_samples_(num_samples),
      table_size_(table_size),
      offset_(objective.offset.value_or(
          objective.correct ? -std::log(std::max<int64_t>(table_size, 1))
                            : 0)) {}

float ExampleLoss::Bias(float log_count, float multiplicity) const {
  if (objective_.kind == Objective::Kind::kSigmoid) {
    return objective_.correct ? offset_ - log_count : offset_;
  }
  return multiplicity == 1 ? -log_count : std::log(multiplicity) - log_count;
}

// A softmax over slots that were all drawn alike learns the true probabilities.
// Ours have no negative that is the positive, so the positive's own slot stands
// for those that such a draw would have given it too.
PositiveCorrection ExampleLoss::CorrectionOf(const Scores& scores,
                                             size_t positive, bool drew) const {
  const double log_count = scores.positive_log_counts[positive];
  PositiveCorrection correction = {-log_count};
  if (scores.positives.size() > 1)
    correction.variance = std::max(0.0, std::expm1(-log_count));
  if (redraws_ == Redraws::kShared) {
    if (const float hits = scores.positive_hits[positive]; hits > 0)
      correction.own += std::log1p(hits);
  } else if (redraws_ == Redraws::kPerExample && drew) {
    // Each negative's count is raised because the positives were left out of
    // the draw, by a share that matters only among very few rows.
    const int64_t others = table_size_ - scores.listed();
    const double slot = others > 3 ? 1 : 1 - 1.0 / std::max<int64_t>(others, 1);
    correction.own = std::log1p(slot * std::exp(-log_count));
  }
  return correction;
}

ExampleLoss::Result ExampleLoss::Softmax(const Scores& scores) const {
  float* negatives = scores.negatives.data();
  const size_t count = scores.negatives.size();
  const simd::ExpSum drawn =
      simd::Exponentiate(negatives, scores.biases, count);
  const absl::Span<float> own = scores.positives, hardest = scores.hardest;
  const bool drew = drawn.sum != 0;
  const bool took_all = !drew && table_size_ <= scores.listed();
  absl::FixedArray<PositiveCorrection, 8> corrections(own.size());
  for (size_t i = 0; i < own.size(); ++i) {
    // One that, as a negative, would have been taken for certain needs none.
    if (!hardest.empty() && (took_all || own[i] >= hardest.back())) continue;
    corrections[i] = CorrectionOf(scores, i, drew);
  }
  if (hardest.empty()) {
    const SoftmaxResult result = SoftmaxLoss(own, corrections, drawn);
    simd::Scale(negatives, result.negative_factor, count, negatives);
    return {result.loss, 0};
  }

  const absl::FixedArray<float> unbiased(hardest.size(), 0.0f);
  const simd::ExpSum hard =
      simd::Exponentiate(hardest.data(), unbiased.data(), hardest.size());
  simd::ExpSum all = drawn;
  all.Add(hard);
  const SoftmaxResult result = SoftmaxLoss(own, corrections, all);
  const auto factor = [&](simd::ExpSum part) {
    return result.negative_factor * std::exp(double{part.shift} - all.shift);
  };
  simd::Scale(negatives, factor(drawn), count, negatives);
  simd::Scale(hardest.data(), factor(hard), hardest.size(), hardest.data());
  return {result.loss, 0};
}

ExampleLoss::Result ExampleLoss::Sigmoid(const Scores& scores) const {
  float* negatives = scores.negatives.data();
  const size_t count = scores.negatives.size();
  const double share = 1.0 / num_samples_;
  auto [loss, slope] =
      simd::Sigmoids(negatives, scores.biases, scores.multiplicities, count);
  simd::Scale(negatives, share, count, negatives);

  const double label =
      objective_.divide_labels ? 1.0 / scores.positives.size() : 1;
  for (size_t i = 0; i < scores.positives.size(); ++i) {
    const double logit =
        double{scores.positives[i]} + Bias(scores.positive_log_counts[i]);
    const double small = std::exp(-std::abs(logit));
    const double excess = (logit > 0 ? 1 : small) / (1 + small) - label;
    loss += std::max(logit, 0.0) - logit * label + std::log1p(small);
    slope += excess;
    scores.positives[i] = excess * share;
  }
  return {static_cast<float>(loss * share), static_cast<float>(slope * share)};
}

void PerExampleLoss(const Rows& rows, const Draw& draw,
                    const float* positive_values, const ExampleLoss& loss,
                    Batch batch, const LossParts& parts,
                    const Threads& threads) {
  const Positives& positives = *batch.positives;
  const size_t dim = rows.width();
  const size_t width = draw.width;
  std::copy_n(positive_values, parts.positive_values.size(),
              parts.positive_values.begin());
  threads.For(
      positives.unmasked.size(), Grain(width * (dim + 16) / 4),
      [&](size_t begin, size_t end) {
        // The rows of all these examples' slots, so that prefetching runs on
        // from one example into the next.
        std::vector<const void*> slots;
        std::vector<size_t> ends;
        // The positives are stored as the negatives are, which changes none.
        const RowStorage& storage = rows.storage();
        const size_t row_bytes = storage.bytes(RowStorage::kValues);
        const size_t first_positive =
            positives.starts[positives.unmasked[begin]];
        const size_t positive_count =
            positives.starts[positives.unmasked[end - 1] + 1] - first_positive;
        const Buffer<char> stored(positive_count * row_bytes);
        simd::Narrow(storage.type(), positive_values + first_positive * dim,
                     positive_count * dim, stored.data());
        slots.reserve((end - begin) * width);
        for (size_t i = begin; i < end; ++i) {
          const size_t example = positives.unmasked[i];
          for (int32_t p = positives.starts[example];
               p < positives.starts[example + 1]; ++p) {
            slots.push_back(&stored[(p - first_positive) * row_bytes]);
          }
          for (RowId row : draw.rows.span().subspan(example * width, width)) {
            if (row == kNoRow) break;
            rows.PrefetchRecord(row);
            slots.push_back(storage.Stored(row));
          }
          ends.push_back(slots.size());
        }

        std::vector<float> scores(width), biases(width);
        const std::vector<float> ones(width, 1);
        RowNorms norms(batch.unit_rows ? width : 0, dim);
        size_t start = 0;
        for (size_t i = begin; i < end; start = ends[i++ - begin]) {
          const size_t example = positives.unmasked[i];
          const size_t first = positives.starts[example];
          const size_t own = positives.count(example);
          const size_t filled = ends[i - begin] - start;
          const size_t negatives = filled - own;
          const float* input = &batch.inputs[example * dim];
          const size_t known = slots.size() - start;
          const simd::StoredRows own_rows = storage.View(&slots[start]);
          if (batch.unit_rows) {
            norms.Score(input, own_rows, filled, known, scores.data());
          } else {
            simd::Dots(input, own_rows, filled, known, scores.data(), nullptr);
          }
          for (size_t s = 0; batch.bias && s < filled; ++s)
            scores[s] += storage.BiasOf(own_rows.rows[s]);
          RowRef* refs = &parts.negatives[i * width];
          for (size_t n = 0; n < negatives; ++n) {
            biases[n] = loss.Bias(draw.log_counts[example * width + n]);
            refs[n] = rows.ref(draw.rows[example * width + n]);
          }
          std::fill(refs + negatives, refs + width, kNoRowRef);

          const auto [labels, hardest] =
              positives.Split(example, {scores.data(), own});
          const ExampleLoss::Result result =
              loss.Differentiate({labels,
                                  &draw.positive_log_counts[first],
                                  hardest,
                                  {scores.data() + own, negatives},
                                  biases.data(),
                                  ones.data()});
          parts.losses[i] = result.loss;
          parts.offset_gradients[i] = result.offset_gradient;
          std::copy_n(scores.data(), own, &parts.positive_coefficients[first]);
          const auto write_negatives = [&](float* to) {
            std::fill(std::copy_n(scores.data() + own, negatives, to),
                      to + width, 0.0f);
          };
          if (batch.unit_rows && batch.bias)
            write_negatives(
                &parts.own_coefficients[parts.negatives.size() + i * width]);
          if (batch.unit_rows)
            norms.Differentiate(
                {scores.data(), filled}, own,
                parts.own_coefficients.subspan(i * width, width));
          float* to_input = &parts.input_gradients[i * dim];
          if (batch.bias) to_input[dim - 1] = 0;
          simd::WeightedSum(own_rows, scores.data(), filled, to_input);
          write_negatives(&parts.negative_coefficients[i * width]);
        }
      });
}

}  // namespace carls
