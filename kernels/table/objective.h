// The losses of one example, from its scores. Every way of computing the scores
// ends here, so the formulas exist once.
#ifndef CARLS_KERNELS_TABLE_OBJECTIVE_H_
#define CARLS_KERNELS_TABLE_OBJECTIVE_H_

#include <cstdint>
#include <limits>
#include <optional>

#include "absl/types/span.h"
#include "kernels/simd/activations.h"

namespace carls {

// The score that makes a negative void.
inline constexpr float kVoidScore = -std::numeric_limits<float>::infinity();

struct Objective {
  enum class Kind { kSoftmax, kSigmoid };

  Kind kind = Kind::kSoftmax;
  // The rest is for the sigmoid loss alone.
  bool correct = true;
  std::optional<float> offset;
  // Whether the positives share one label between them, as in CARLS.
  bool divide_labels = false;
};

// An example's scores, each of which is replaced by the loss's derivative.
struct Scores {
  absl::Span<float> positives;
  const float* positive_log_counts;
  absl::Span<float> negatives;
  // For each negative: ExampleLoss::Bias, and how many slots it stands for.
  const float* biases;
  const float* multiplicities;
};

class ExampleLoss {
 public:
  struct Result {
    float loss;
    float offset_gradient;
  };

  ExampleLoss(const Objective& objective, size_t num_samples,
              int64_t table_size);

  // What to add to the score of a negative that fills `multiplicity` slots.
  float Bias(float log_count, float multiplicity = 1) const;

  // Needs at least one positive.
  Result Differentiate(const Scores& scores) const;

 private:
  Result Sigmoid(const Scores& scores) const;

  Objective objective_;
  size_t num_samples_;
  float offset_;
};

struct SoftmaxResult {
  float loss;
  // Turns a negative's exp(logit - shift) into the loss's derivative.
  float negative_factor;
};

// The mean over the positives of a cross entropy that corrects that positive
// alone. Replaces their scores by derivatives. Null `log_counts` are zeros.
SoftmaxResult SoftmaxLoss(absl::Span<float> positives, const float* log_counts,
                          simd::ExpSum negatives);

}  // namespace carls

#endif  // CARLS_KERNELS_TABLE_OBJECTIVE_H_
