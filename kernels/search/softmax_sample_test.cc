#include "tests/cpp/brute_force.h"

namespace carls::test {
namespace {

Doubles Softmax(Doubles logits) {
  const double log_sum = LogSumExp(logits);
  for (double& logit : logits) logit = std::exp(logit - log_sum);
  return logits;
}

TEST(SoftmaxSampleTest, OrderedPairsAreDrawnWithoutReplacement) {
  constexpr size_t kDraws = 20'000;
  const Floats scores = {0.3, -0.5, 1, 0, 0.8};
  InParallel(4, [&](size_t number) {
    // The five likely rows lie this far apart, among hopeless ones.
    const int64_t gap = number % 2 == 0 ? 1 : 1250;
    const float temperature = number < 2 ? 0.5 : 3;
    Floats rows(4 * gap + 1, -500);
    Doubles logits;
    for (size_t i = 0; i < 5; ++i) rows[i * gap] = scores[i];
    for (size_t i = 0; i < 4; ++i) logits.push_back(scores[i] / temperature);
    Asked asked = {2, false, 1, temperature};
    asked.exclude = IdLists(kDraws, {4 * gap});
    const Ids drawn =
        NumberedTable(1, rows).Search(Floats(kDraws, 1), asked).ids;

    const Doubles chances = Softmax(logits);
    Doubles counts, expected;
    for (int64_t a = 0; a < 4; ++a) {
      for (int64_t b = 0; b < 4; ++b) {
        if (a == b) continue;
        expected.push_back(chances[a] * chances[b] / (1 - chances[a]));
        double& count = counts.emplace_back();
        for (size_t i = 0; i < drawn.size(); i += 2)
          count += drawn[i] == a * gap && drawn[i + 1] == b * gap;
      }
    }
    EXPECT_EQ(std::accumulate(counts.begin(), counts.end(), 0.0), kDraws);
    EXPECT_TRUE(AreDrawnFrom(counts, expected)) << gap << " " << temperature;
  });
}

TEST(SoftmaxSampleTest, EachOfManyRowsIsDrawnByItsProbability) {
  const Floats rows = Gaussian(2000, 0, 0.5);
  NumberedTable table(1, rows);
  table.threads = SeveralThreads(3);
  Doubles counts(rows.size());
  for (int64_t id : table.Search(Floats(50'000, 1), {1, false, 1, 1}).ids)
    ++counts.at(id);
  EXPECT_TRUE(AreDrawnFrom(counts, Softmax({rows.begin(), rows.end()})));
}

TEST(SoftmaxSampleTest, LogProbabilitiesAreThoseAmongTheKeysNotExcluded) {
  constexpr size_t kDim = 21, kRows = 3000, kQueries = 140, kDrawn = 30;
  Floats rows = Gaussian(kRows * kDim, 0),
         queries = Gaussian(kQueries * kDim, 1);
  std::fill_n(&rows[7 * kDim], kDim, 0);
  std::fill_n(&queries[3 * kDim], kDim, 0);
  for (bool cosine : {false, true}) {
    Asked asked = {kDrawn, cosine, 1, 2};
    asked.exclude.emplace();
    std::vector<Doubles> chances;
    for (size_t q = 0; q < kQueries; ++q) {
      asked.exclude->push_back(Range(0, q % 9));
      if (q % 2 == 1) asked.exclude->back().push_back(1'000'000);
      Doubles logits(kRows, -HUGE_VAL);
      for (size_t r = q % 9; r < kRows; ++r) {
        const float *query = &queries[q * kDim], *row = &rows[r * kDim];
        logits[r] = Dot(query, row, kDim) / 2 /
                    (cosine ? NormOr1(query, kDim) * NormOr1(row, kDim) : 1);
      }
      chances.push_back(Softmax(logits));
    }
    OnEachInstructionSet([&] {
      const Found found = NumberedTable(kDim, rows).Search(queries, asked);
      std::vector<Doubles> left = chances;
      Doubles expected;
      for (size_t i = 0; i < found.ids.size(); ++i) {
        const double chance =
            std::exchange(left[i / kDrawn].at(found.ids[i]), 0);
        ASSERT_GT(chance, 0) << "A key is excluded, or comes twice.";
        expected.push_back(std::log(chance));
      }
      EXPECT_TRUE(AreClose(found.scores, expected));
    });
  }
}

}  // namespace
}  // namespace carls::test
