// Losses and draws beside other writes.

#include "tests/cpp/training.h"
#include "tests/cpp/test_store.h"

namespace carls::test {
namespace {

Ids SomeIds(size_t count, int64_t end, Random& random) {
  Ids ids(count);
  for (int64_t& id : ids) id = random.Bits() % end;
  return ids;
}

// One step of the sampled softmax, with two positives for each example.
void TrainOnce(NumberedTable& table, Sampler sampler, size_t examples,
               int64_t keys, Random& random) {
  IdLists positives(examples);
  for (Ids& own : positives) own = SomeIds(2, keys, random);
  Floats inputs = table.Lookup(SomeIds(examples, keys, random));
  for (float& input : inputs) input += 0.1;
  Passes passes = Differentiate(table, positives, inputs, {sampler, 30});
  EXPECT_TRUE(std::isfinite(passes.losses[0]));
  table.Apply(std::move(passes.to_rows));
}

TEST(TrainingTest, ThreadsTrainSearchAndRemoveAtOnce) {
  constexpr size_t kDim = 24, kRounds = 60, kBest = 20;
  constexpr int64_t kKeys = 20'000;
  NumberedTable table(NumberedOptions(kDim));
  const Floats queries = Gaussian(40 * kDim, 0);
  const auto search = [&] {
    const auto [ids, scores] = table.Search(queries, {kBest});
    for (size_t i = 0; i < ids.size(); ++i) {
      const size_t first = i - i % kBest;
      ASSERT_TRUE(i == first || scores[i - 1] >= scores[i]);
      ASSERT_TRUE(ids[i] == kPadding ||
                  std::count(&ids[first], &ids[i], ids[i]) == 0);
    }
  };
  // A trainer for each sampler, two searchers and a remover.
  SeveralThreads(15).For(15, 1, [&](size_t task, size_t) {
    Random random(task);
    const Sampler sampler = {static_cast<Sampler::Distribution>(task % 3), 0.75,
                             task >= 6, task % 6 < 3};
    for (size_t round = 0; round < kRounds; ++round) {
      if (task < 12) {
        TrainOnce(table, sampler, 200, kKeys, random);
      } else if (task < 14) {
        search();
      } else {
        table.Remove(SomeIds(500, kKeys, random));
        table.Add(SomeIds(500, kKeys, random));
      }
    }
  });
  const Contents all = table.Export();
  EXPECT_EQ(table.Describe().step, static_cast<int64_t>(12 * kRounds));
  EXPECT_TRUE(table.Lookup(all.ids) == all.values);
  Doubles best(40, -HUGE_VAL);
  for (size_t q = 0; q < best.size(); ++q) {
    for (size_t at = 0; at < all.values.size(); at += kDim)
      best[q] =
          std::max(best[q], Dot(&queries[q * kDim], &all.values[at], kDim));
  }
  EXPECT_TRUE(AreClose(table.Search(queries, {1}).scores, best));
}

TEST(TrainingTest, DrawsAfterEvictionsEqualThoseOfATableThatWasLoadedSo) {
  ForEachSampler([](Sampler sampler) {
    NumberedTable table(Bounded(1, 100, NumberedOptions(2))),
        fresh(NumberedOptions(2));
    Random random(0);
    for (int step = 0; step < 20; ++step)
      TrainOnce(table, sampler, 30, 250, random);
    ASSERT_GT(table.Describe().evictions, 100);
    const std::string save = Written([&](ByteSink sink) {
      return table.shard(0).Run(calls::Save{{}, sink}, {});
    });
    fresh.Run(calls::Restore{*SourceOf(save), true});
    const Labels labels({{1}, {2}});
    const auto drawn = [&](NumberedTable& own) {
      std::vector<std::pair<int64_t, double>> all;
      for (const Slots& slots : DrawSlots(own, labels, sampler, 50)) {
        for (Slot slot : slots.negatives)
          all.emplace_back(slot.id, slot.log_count);
      }
      return all;
    };
    EXPECT_EQ(drawn(table), drawn(fresh));
  });
}

}  // namespace
}  // namespace carls::test
