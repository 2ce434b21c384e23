#include "kernels/loss/softmax_loss.h"

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace carls {

namespace {

TEST(SoftmaxLossTest, ItsDerivativesAreThoseOfItsLoss) {
  // The first positive is heavy enough to be damped in the others' terms.
  const std::vector<float> scores = {3, 0.5, -1};
  const PositiveCorrection corrections[] = {{0.3, 50}, {1, 0.2}, {0, 0}};
  const auto loss_at = [&](size_t place, float move) {
    std::vector<float> moved = scores;
    if (place < moved.size()) moved[place] += move;
    return SoftmaxLoss(absl::MakeSpan(moved), corrections,
                       {place == 3 ? move : 0, 4})
        .loss;
  };
  std::vector<float> slopes = scores;
  const SoftmaxResult result =
      SoftmaxLoss(absl::MakeSpan(slopes), corrections, {0, 4});
  slopes.push_back(4 * result.negative_factor);
  for (size_t place = 0; place < slopes.size(); ++place)
    EXPECT_NEAR(slopes[place],
                (loss_at(place, 0.01) - loss_at(place, -0.01)) / 0.02, 1e-4)
        << place;
}

}  // namespace

}  // namespace carls
