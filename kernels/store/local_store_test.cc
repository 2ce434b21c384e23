#include "kernels/store/local_store.h"

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace carls {

namespace {

// Whatever derives from the rows must follow every kind of write.
TEST(LocalStoreTest, ASearchAndADrawSeeEveryWrite) {
  TableOptions options;
  options.dim = 1;
  options.max_size = 3;
  options.optimizer.learning_rate = 1;
  LocalStore store(options);
  const auto run = [&](auto&& call) {
    EXPECT_EQ(store.Run(call, {}), absl::OkStatus());
  };
  const auto best_and_weight = [&] {
    std::string best;
    float score;
    run(calls::Search{{{1}, 1, false, {{}, {0, 0}}, {}},
                      [&](size_t, Key key) { best = key; },
                      {&score, 1}});
    calls::Weigh weigh = {{Sampler::Distribution::kFrequency, 1}, {}, {}};
    run(weigh);
    return absl::StrCat(best, " ", weigh.total);
  };

  run(calls::Assign{{{"a", "b", "c"}, {3, 2, 1}, {10, 20, 30}}});
  EXPECT_EQ(best_and_weight(), "a 63");
  run(calls::Add{{"d"}});
  EXPECT_EQ(best_and_weight(), "b 53");
  Gradient gradient;
  gradient.vectors = Buffer<float>::CopyOf({-5});
  gradient.keys = OwnedKeys({"d"});
  gradient.key_terms = {{0, 1}};
  gradient.Measure({});
  run(calls::Apply{{&gradient, 1}});
  EXPECT_EQ(best_and_weight(), "d 54");
  run(calls::Remove{{"d", "b", "d"}});
  EXPECT_EQ(best_and_weight(), "c 31");
}

TEST(LocalStoreTest, AStepsRateAndDecayHoldForItAlone) {
  for (const float weight_decay : {0.0f, 0.25f}) {
    TableOptions options;
    options.dim = 1;
    options.optimizer.learning_rate = 1;
    options.optimizer.weight_decay = weight_decay;
    LocalStore store(options);
    const auto step = [&](float rate_factor, float decay) {
      EXPECT_TRUE(store.Run(calls::Assign{{{"a"}, {8}}}, {}).ok());
      Gradient gradient;
      gradient.vectors = Buffer<float>::CopyOf({2});
      gradient.keys = OwnedKeys({"a"});
      gradient.key_terms = {{0, 1}};
      gradient.Measure({});
      calls::Apply apply = {{&gradient, 1}};
      apply.rate_factor = rate_factor;
      apply.decay = decay;
      EXPECT_EQ(store.Run(apply, {}).ok(), rate_factor > 0 && decay >= 0);
      float value;
      EXPECT_TRUE(
          store.Run(calls::Lookup{{"a"}, Unknown::kMean, {&value, 1}}, {})
              .ok());
      return value;
    };
    // The optimizer's own decay wins, and follows the rate.
    EXPECT_EQ(step(0.5, 0.5), weight_decay > 0 ? 6 : 3);
    EXPECT_EQ(step(1, 0), weight_decay > 0 ? 4 : 6);
    EXPECT_EQ(step(0, 0), 8);
    EXPECT_EQ(step(1, -1), 8);
  }
}

}  // namespace

}  // namespace carls
