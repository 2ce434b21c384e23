// What the samplers draw, and how they correct for it. The draw that is joined
// from three shards must keep the same rules as one table's.

#include <set>

#include "tests/cpp/training.h"

namespace carls::test {
namespace {

using Kind = Sampler::Distribution;

constexpr int64_t kKeys = 24, kNewKey = kKeys;

void ForEachSamplerAndSharding(absl::FunctionRef<void(Sampler, int)> body) {
  ForEachSampler([&](Sampler sampler) {
    for (int shards : {1, 3}) {
      SCOPED_TRACE(::testing::Message() << shards << " shards");
      body(sampler, shards);
    }
  });
}

int64_t CountOf(int64_t id) {
  constexpr int64_t kCounts[] = {200, 0, 37, 5, 1, 90, 0, 12};
  return id == kNewKey ? 0 : kCounts[id % 8];
}

NumberedTable CountedTable(int shards) {
  Ids counts;
  for (int64_t id = 0; id < kKeys; ++id) counts.push_back(CountOf(id));
  return NumberedTable(1, Floats(kKeys), counts, shards);
}

// Of each row of that table, and then of a new one.
Doubles WeightsOf(const NumberedTable& table, Sampler sampler) {
  Doubles weights;
  double ranks[3] = {};
  for (int64_t id = 0; id <= kNewKey; ++id) {
    const double rank = ++ranks[table.ShardOf(id)];
    weights.push_back(sampler.distribution == Kind::kLogUniform
                          ? std::log((rank + 1) / rank)
                          : std::pow(CountOf(id) + 1.0, sampler.power));
  }
  return weights;
}

// The rule of every sampler: a row's draws, each divided by its expected count,
// have a mean of 1. So they do together with any weights.
void ExpectCorrectedCountsOf1(NumberedTable& table, const Ids& ids,
                              const IdLists& positives, Sampler sampler,
                              size_t num_samples, int draws, double errors) {
  const Labels labels(positives);
  const size_t size = *std::max_element(ids.begin(), ids.end()) + 1;
  const Floats scores = Gaussian(size, 0);
  std::vector<Moments> each(positives.size() * size), sums(positives.size());
  for (int draw = 0; draw < draws; ++draw) {
    const auto examples = DrawSlots(table, labels, sampler, num_samples);
    for (size_t e = 0; e < examples.size(); ++e) {
      Doubles corrected(size);
      double sum = 0;
      for (const Slot& slot : examples[e].negatives) {
        corrected.at(slot.id) += std::exp(-slot.log_count);
        sum += std::exp(scores[slot.id] - slot.log_count);
      }
      for (int64_t id : ids) each[e * size + id].Add(corrected[id]);
      sums[e].Add(sum);
    }
  }
  for (size_t e = 0; e < positives.size(); ++e) {
    double exact = 0;
    for (int64_t id : ids) {
      const Moments& own = each[e * size + id];
      if (Has(positives[e], id)) {
        EXPECT_EQ(own.mean(), 0) << "positive " << id;
        continue;
      }
      exact += std::exp(scores[id]);
      // A row that is nearly sure to be drawn may never have been missed.
      EXPECT_TRUE(std::abs(own.mean() - 1) < 5.0 / draws ||
                  own.ErrorsFrom(1) < errors)
          << "key " << id << " has " << own.mean();
    }
    EXPECT_LT(sums[e].ErrorsFrom(exact), 4) << "example " << e;
  }
}

TEST(SamplerTest, EachRowsCorrectedCountHasAMeanOf1) {
  ForEachSamplerAndSharding([](Sampler sampler, int shards) {
    for (size_t num_samples : {8, 20}) {
      SCOPED_TRACE(num_samples);
      NumberedTable table = CountedTable(shards);
      ExpectCorrectedCountsOf1(table, Range(0, kKeys),
                               {{0}, {5, 2, kNewKey}, {23, 1}}, sampler,
                               num_samples, 20'000, 4.5);
    }
  });
}

TEST(SamplerTest, ThatHoldsOnUnevenAndEmptyShards) {
  ForEachSampler([](Sampler sampler) {
    NumberedTable table(NumberedOptions(1), 3);
    Ids ids;
    for (int64_t id = 0; ids.size() < 12; ++id) {
      if (table.ShardOf(id) == (ids.size() == 11)) ids.push_back(id);
    }
    table.Assign(ids, Floats(12), {7, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0, 20});
    ExpectCorrectedCountsOf1(table, ids, {{ids[0]}}, sampler, 5, 10'000, 4.5);
  });
}

TEST(SamplerTest, ThatHoldsBesideAPositiveWithNearlyAllTheWeight) {
  ForEachSamplerAndSharding([](Sampler sampler, int shards) {
    if (sampler.distribution != Kind::kFrequency || sampler.shared) return;
    sampler.power = 4;
    for (int64_t count : {20, 100'000}) {
      NumberedTable table(1, Floats(12),
                          {count, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}, shards);
      ExpectCorrectedCountsOf1(table, Range(0, 12), {{0}}, sampler, 5, 20'000,
                               4.5);
    }
  });
}

TEST(SamplerTest, ThatHoldsAroundAFewHugeCounts) {
  Ids counts;
  for (int id = 0; id < 700; ++id)
    counts.push_back(id % 70 == 0 ? 1e7 * std::pow(10, id / 630.0) : id % 7);
  ForEachSamplerAndSharding([&](Sampler sampler, int shards) {
    if (sampler.distribution != Kind::kFrequency ||
        sampler.redraws() == Redraws::kShared)
      return;
    sampler.power = 1;
    NumberedTable table(1, Floats(700), counts, shards);
    ExpectCorrectedCountsOf1(table, Range(0, 700),
                             {sampler.unique ? Ids{70} : Range(0, 700, 70)},
                             sampler, 40, 4000, 6);
  });
}

TEST(SamplerTest, DrawsWithReplacementFollowTheirWeights) {
  static constexpr size_t kDraws = 200'000;
  ForEachSamplerAndSharding([](Sampler sampler, int shards) {
    if (sampler.unique) return;
    NumberedTable table = CountedTable(shards);
    const Slots slots =
        DrawSlots(table, Labels({{5, kNewKey}}), sampler, kDraws + 2)[0];
    Doubles chances = WeightsOf(table, sampler);
    const double total = std::accumulate(chances.begin(), chances.end() - 1,
                                         sampler.shared ? 0 : -chances[5]);
    for (double& chance : chances) chance /= total;
    Doubles counts(kKeys), found, expected;
    for (const Slot& slot : slots.negatives) ++counts.at(slot.id);
    for (const auto* part : {&slots.positives, &slots.negatives}) {
      for (const Slot& slot : *part) {
        found.push_back(slot.log_count);
        expected.push_back(std::log(kDraws * chances[slot.id]));
      }
    }
    EXPECT_TRUE(AreClose(found, expected, 1e-6));
    EXPECT_EQ(slots.negatives.size() + slots.positives[0].hits, kDraws);
    counts[5] += slots.positives[0].hits;
    for (int64_t id = 0; id < kKeys; ++id) {
      const double mean = id == 5 && !sampler.shared ? 0 : kDraws * chances[id];
      EXPECT_NEAR(counts[id], mean, 4.5 * std::sqrt(mean)) << id;
    }
  });
}

TEST(SamplerTest, AUniqueDrawRepeatsNoRowAndCorrectsAllByOneClock) {
  ForEachSamplerAndSharding([](Sampler sampler, int shards) {
    if (!sampler.unique) return;
    NumberedTable table = CountedTable(shards);
    const Slots slots =
        DrawSlots(table, Labels({{5, kNewKey}}), sampler, 10)[0];
    const Doubles weights = WeightsOf(table, sampler);
    std::set<int64_t> distinct;
    Doubles times;
    for (const auto* part : {&slots.positives, &slots.negatives}) {
      for (const Slot& slot : *part) {
        distinct.insert(slot.id);
        times.push_back(-std::log1p(-std::exp(slot.log_count)) /
                        weights[slot.id]);
      }
    }
    EXPECT_EQ(distinct.size(), 10u - slots.positives[0].hits);
    EXPECT_TRUE(AreClose(times, Doubles(distinct.size(), times[0]), 1e-4));
  });
}

TEST(SamplerTest, ADrawOfNothingOrOfEveryRowCorrectsNothing) {
  ForEachSamplerAndSharding([](Sampler sampler, int shards) {
    const auto negatives = [&](NumberedTable&& table, size_t num_samples) {
      const Slots slots =
          DrawSlots(table, Labels({{0, 1}}), sampler, num_samples)[0];
      for (const auto* part : {&slots.positives, &slots.negatives}) {
        for (const Slot& slot : *part) EXPECT_EQ(slot.log_count, 0);
      }
      return slots.negatives.size();
    };
    EXPECT_EQ(negatives(CountedTable(shards), 2), 0u);
    EXPECT_EQ(negatives(NumberedTable(1, {}, {}, shards), 5), 0u);
    if (!sampler.unique) return;
    EXPECT_EQ(negatives(CountedTable(shards), 40), kKeys - 2u);
  });
}

TEST(SamplerTest, FrequenciesOfManyPowersFollowTrainingGrowthAndRemoval) {
  NumberedTable table(NumberedOptions(1));
  Random random(0);
  const std::pair<int64_t, size_t> turns[] = {
      {5, 0}, {9, 2}, {70, 0}, {5000, 100}, {5000, 4999}, {600, 0}, {600, 591}};
  // The first few keep their trees, and all of them are too many for that.
  const Floats powers = {0,     0.75, -0.5, 2,   -1, -0.75,
                         -0.25, 0.1,  0.25, 0.5, 1,  3};
  for (size_t used : {size_t{4}, powers.size()}) {
    for (const auto& [size, removed] : turns) {
      Ids ids(3 * size);
      for (int64_t& id : ids) id = random.Bits() % size;
      table.Train(ids, Floats(ids.size()));
      table.Add({size + 10'000});
      (ids = Shuffled(Range(0, size), size)).resize(removed);
      table.Remove(ids);
      const Contents all = table.Export();
      for (float power : absl::MakeSpan(powers).first(used)) {
        Doubles weights(16'000), ratios;
        double total = 0;
        for (size_t r = 0; r < all.ids.size(); ++r)
          total += weights[all.ids[r]] = std::pow(all.counts[r] + 1.0, power);
        const Sampler sampler = {Kind::kFrequency, power, true};
        const Slots slots =
            DrawSlots(table, Labels(IdLists{{-5}}), sampler, 1001)[0];
        for (const Slot& slot : slots.negatives)
          ratios.push_back(std::exp(slot.log_count) * total / weights[slot.id]);
        EXPECT_TRUE(AreClose(ratios, Doubles(1000, 1000)))
            << size << " " << power;
      }
    }
  }
}

}  // namespace
}  // namespace carls::test
