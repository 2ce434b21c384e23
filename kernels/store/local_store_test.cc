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

}  // namespace

}  // namespace carls
