// sampling/sampler_test.cc holds the joined draw to the rules of all samplers.

#include "kernels/shards/choice.h"

#include "tests/cpp/training.h"

namespace carls::test {
namespace {

TEST(ChoiceTest, TheFirstTwoNegativesHaveOneTablesJointDistribution) {
  const Ids counts = {9, 0, 3, 1, 0, 5, 2};
  const Labels labels(IdLists{{7}});
  ForEachSampler([&](Sampler sampler) {
    // Each shard ranks its own rows for this one.
    if (sampler.distribution == Sampler::Distribution::kLogUniform) return;
    NumberedTable table(1, Floats(7), counts, 3);
    Doubles weights, pairs(49), found, expected;
    for (int64_t count : counts)
      weights.push_back(std::pow(count + 1, sampler.power));
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (int draw = 0; draw < 10'000; ++draw) {
      const Slots slots = DrawSlots(table, labels, sampler, 4)[0];
      ++pairs.at(7 * slots.negatives.at(0).id + slots.negatives.at(1).id);
    }
    for (size_t a = 0; a < 7; ++a) {
      for (size_t b = 0; b < 7; ++b) {
        if (sampler.unique && a == b) {
          EXPECT_EQ(pairs[7 * a + b], 0);
          continue;
        }
        found.push_back(pairs[7 * a + b]);
        expected.push_back(weights[a] / total * weights[b] /
                           (total - sampler.unique * weights[a]));
      }
    }
    EXPECT_TRUE(AreDrawnFrom(found, expected));
  });
}

}  // namespace
}  // namespace carls::test
