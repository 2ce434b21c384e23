#include "kernels/client/waiting_step.h"

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/base/memory.h"

namespace carls {

namespace {

using testing::ElementsAre;
using testing::IsEmpty;

class WaitingStepTest : public testing::Test {
 protected:
  // Its pass number is its value too.
  static std::vector<Gradient> One(int value, Sender sender = {}) {
    std::vector<Gradient> one(1);
    one[0].origin.pass_number = value;
    one[0].sender = sender;
    one[0].vectors = Buffer<float>::CopyOf({static_cast<float>(value)});
    one[0].key_terms = {{0, 1}};
    return one;
  }

  std::vector<std::vector<float>> Due() {
    std::vector<std::vector<float>> steps;
    for (const Step& step : step_.TakeSteps()) {
      auto& values = steps.emplace_back();
      for (const Gradient& gradient : step.gradients)
        values.push_back(gradient.vectors[0] *
                         gradient.key_terms[0].coefficient);
    }
    return steps;
  }

  WaitingStep step_;
};

TEST_F(WaitingStepTest, GradientsComeInTheOrderOfTheirForwardPasses) {
  for (int number : {2, 0, 1}) step_.Wait(One(number));
  EXPECT_THAT(Due(), ElementsAre(ElementsAre(0, 1, 2)));
}

TEST_F(WaitingStepTest, AStagedGradientIsItsTicketsAlone) {
  step_.Stage({4}, std::move(One(7)[0]), {});
  EXPECT_THAT(Due(), IsEmpty());
  EXPECT_THAT(step_.Unstage({8}), IsEmpty());
  EXPECT_EQ(step_.Unstage({4 + 1}).size(), 1);
  EXPECT_THAT(step_.Unstage({4}), IsEmpty());
}

TEST_F(WaitingStepTest, AThreadDiscardsItsOwnGradientsAlone) {
  step_.Wait(One(5, {1}));
  step_.Wait(One(6, {2}));
  step_.DiscardOf(2);
  EXPECT_THAT(Due(), ElementsAre(ElementsAre(5)));
}

TEST_F(WaitingStepTest, ANewPassReleasesOrDropsWhatItsSenderStillHolds) {
  step_.Wait(One(1, {1, 5}), true);
  step_.Wait(One(2, {2, 5}), true);
  step_.Wait(One(3, {1, 6}), true);
  step_.Release({1, 6}, false);
  for (int owner : {5, 6}) step_.Release({1, owner}, true);
  EXPECT_THAT(Due(), ElementsAre(ElementsAre(1)));
}

TEST_F(WaitingStepTest, AHeldGradientWaitsForItsOwnersOptimizer) {
  step_.Wait(One(8, {0, 1}), true);
  step_.Wait(One(9, {0, 2}), true);
  step_.Gather(77, {1}, 0.25, {});
  EXPECT_THAT(Due(), IsEmpty());
  step_.DiscardUngathered({1, 2});
  step_.Gather(77, {1, 2}, 1, {});
  step_.ReleaseGathered(77, {});
  EXPECT_THAT(Due(), ElementsAre(ElementsAre(2)));
}

}  // namespace

}  // namespace carls
