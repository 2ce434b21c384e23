// The losses of one example, from its scores. Every way of computing the scores
// ends here, so the formulas exist once.
#pragma once

#include <limits>

#include "kernels/loss/softmax_loss.h"
#include "kernels/model/options.h"
#include "kernels/model/positives.h"
#include "kernels/rows/rows.h"
#include "kernels/sampling/sampler.h"

namespace carls {

// The score that makes a negative void.
inline constexpr float kVoidScore = -std::numeric_limits<float>::infinity();

// An example's scores, each of which is replaced by the loss's derivative.
struct Scores {
  // The rows that the draw left out.
  int64_t listed() const { return positives.size() + hardest.size(); }

  absl::Span<float> positives;
  const float* positive_log_counts;
  // The hardest negatives, best first. They were not drawn, so count in full.
  absl::Span<float> hardest;
  absl::Span<float> negatives;
  // For each negative: ExampleLoss::Bias, and how many slots it stands for.
  const float* biases;
  const float* multiplicities;
  // Under Redraws::kShared, how often the draw hit each positive.
  const float* positive_hits = nullptr;
};

class ExampleLoss {
 public:
  struct Result {
    float loss;
    float offset_gradient;
  };

  ExampleLoss(const Objective& objective, Redraws redraws, size_t num_samples,
              int64_t table_size);

  // What to add to the score of a negative that fills `multiplicity` slots.
  float Bias(float log_count, float multiplicity = 1) const;

  // Needs at least one positive.
  Result Differentiate(const Scores& scores) const {
    return objective_.kind == Objective::Kind::kSigmoid ? Sigmoid(scores)
                                                        : Softmax(scores);
  }

 private:
  PositiveCorrection CorrectionOf(const Scores& scores, size_t positive,
                                  bool drew) const;
  Result Softmax(const Scores& scores) const;
  Result Sigmoid(const Scores& scores) const;

  Objective objective_;
  Redraws redraws_;
  size_t num_samples_;
  int64_t table_size_;
  float offset_;
};

// The loss over each example's own negatives. Reads them where they are stored,
// and takes the inputs' gradient while they are still in cache.
// `positive_values` has a row for each of the batch's positives.
void PerExampleLoss(const Rows& rows, const Draw& draw,
                    const float* positive_values, const ExampleLoss& loss,
                    Batch batch, const LossParts& parts,
                    const Threads& threads);

}  // namespace carls
