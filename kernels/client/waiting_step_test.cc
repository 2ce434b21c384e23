#include "kernels/client/waiting_step.h"

#include <cmath>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/base/memory.h"

namespace carls {

namespace {

class WaitingStepTest : public testing::Test {
 protected:
  absl::StatusOr<bool> Queue(int64_t pass_number, float value, int64_t thread,
                             float loss_scale = 1) {
    Gradient gradient;
    gradient.origin.pass_number = pass_number;
    gradient.vectors = Buffer<float>::CopyOf({value});
    gradient.key_terms = {{0, 1}};
    return step_.Queue(std::move(gradient), loss_scale, {0, thread}, {});
  }

  std::vector<float> Waiting() {
    std::vector<float> values;
    for (const Gradient& gradient : step_.Replace())
      values.push_back(gradient.vectors[0]);
    return values;
  }

  WaitingStep step_{"table"};
};

TEST_F(WaitingStepTest, GradientsComeInTheOrderOfTheirForwardPasses) {
  for (int number : {2, 0, 1}) ASSERT_TRUE(Queue(number, number, 1).ok());
  EXPECT_THAT(Waiting(), testing::ElementsAre(0, 1, 2));
}

TEST_F(WaitingStepTest, ANanDiscardsItsOwnThreadsGradientsAlone) {
  ASSERT_TRUE(Queue(0, 5, 1).ok());
  ASSERT_TRUE(Queue(1, 6, 2).ok());
  EXPECT_FALSE(Queue(2, NAN, 2).ok());
  EXPECT_THAT(Waiting(), testing::ElementsAre(5));
}

TEST_F(WaitingStepTest, AScaledGradientWaitsForTheOptimizersStep) {
  step_.Confirm();
  ASSERT_TRUE(Queue(step_.NextPass(), 8, 1, 4).value());
  EXPECT_THAT(Waiting(), testing::IsEmpty());
  step_.Confirm();
  EXPECT_THAT(Waiting(), testing::ElementsAre(2));
}

}  // namespace

}  // namespace carls
