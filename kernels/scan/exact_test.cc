#include "tests/cpp/brute_force.h"

namespace carls::test {
namespace {

TEST(ExactSearchTest, EveryInstructionSetSearchesAnyDimAndValueType) {
  for (size_t dim : {1, 2, 7, 64, 67, 130, 1001}) {
    const Ids ids = Range(0, 3001);
    const Floats rows = Gaussian(ids.size() * dim, 0);
    for (int type = 0; type < (dim == 67 ? 3 : 1); ++type) {
      SCOPED_TRACE(::testing::Message() << "dim " << dim << ", type " << type);
      TableOptions options = NumberedOptions(dim);
      options.value_type = static_cast<ValueType>(type);
      OnEachInstructionSet([&] {
        NumberedTable table(options);
        table.Assign(ids, rows);
        ForBothSimilarities([&](bool cosine) {
          Asked asked = {10, cosine};
          EXPECT_TRUE(SearchesExactly(table, Gaussian(15 * dim, 1), asked));
          asked.allow = {Range(0, 3001, 3)};
          EXPECT_TRUE(SearchesExactly(table, Gaussian(37 * dim, 1), asked));
        });
      });
    }
  }
}

TEST(ExactSearchTest, TheLargestDimIsSearched) {
  NumberedTable table(16384, Gaussian(200 * 16384, 0));
  EXPECT_TRUE(SearchesExactly(table, Gaussian(5 * 16384, 1), {3}));
}

TEST(ExactSearchTest, AnAnswerIsTheSameForAnyBatchKAndNumberOfThreads) {
  constexpr size_t kDim = 50, kMost = 5000;
  NumberedTable table(kDim, Gaussian(70'001 * kDim, 0));
  const Floats queries = Gaussian(300 * kDim, 1);
  EXPECT_TRUE(SearchesExactly(table, queries, {kMost}));
  const Found all = table.Search(queries, {kMost});
  for (size_t threads : {1, 3}) {
    table.threads = SeveralThreads(threads);
    for (size_t count : {1, 3, 16, 70, 300}) {
      for (size_t k : {size_t{1}, size_t{100}, kMost}) {
        const Found some = table.Search({queries.data(), count * kDim}, {k});
        for (size_t i = 0; i < count * k; ++i) {
          const size_t place = i / k * kMost + i % k;
          ASSERT_TRUE(some.ids[i] == all.ids[place] &&
                      some.scores[i] == all.scores[place])
              << count << " queries, k " << k << ", threads " << threads;
        }
      }
    }
  }
}

TEST(ExactSearchTest, RowsThatAreHardToCodeAreSearchedExactly) {
  constexpr size_t kDim = 72;
  for (const char* kind : kAwkwardKinds) {
    SCOPED_TRACE(kind);
    const Floats rows = AwkwardRows(kind, 5000, kDim, 0);
    const Floats queries =
        Joined({AwkwardRows(kind, 6, kDim, 1), AwkwardRows(kind, 2, kDim, 2),
                Gaussian(3 * kDim, 3)});
    OnEachInstructionSet([&] {
      NumberedTable table(kDim, rows);
      ForBothSimilarities([&](bool cosine) {
        EXPECT_TRUE(SearchesExactly(table, queries, {20, cosine}));
        EXPECT_TRUE(SearchesExactly(table, Floats(&queries[0], &queries[kDim]),
                                    {20, cosine}));
      });
    });
  }
}

TEST(ExactSearchTest, RowsNearTheEndOfFloat32AreSearchedExactly) {
  Floats rows = Gaussian(500 * 40, 0);
  for (float& value : rows) value = std::clamp(value, -3.0f, 3.0f) * 1e38f;
  NumberedTable table(40, rows);
  ForBothSimilarities([&](bool cosine) {
    EXPECT_TRUE(
        SearchesExactly(table, Gaussian(5 * 40, 1, 1e-10), {7, cosine}));
  });
}

TEST(ExactSearchTest, EqualScoresPutTheSmallerKeyFirst) {
  const Floats row = Gaussian(19, 0);
  Floats rows(30'000 * 19);
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = row[i % 19];
  NumberedTable table(NumberedOptions(19));
  Ids ids = Range(-30'000, 30'000, 2);
  table.Assign(Shuffled(ids, 0), rows);
  ForBothSimilarities([&](bool cosine) {
    for (size_t count : {1, 40}) {
      const Found found = table.Search(Gaussian(count * 19, 1), {300, cosine});
      for (size_t i = 0; i < found.ids.size(); ++i)
        ASSERT_EQ(found.ids[i], ids[i % 300]);
    }
  });
}

TEST(ExactSearchTest, ExcludedKeysMakeRoomAndOnlyAllowedOnesAreFound) {
  constexpr size_t kDim = 12;
  NumberedTable table(kDim, Gaussian(4000 * kDim, 0));
  Ids even_twice = Range(0, 8000, 2);
  for (int64_t& id : even_twice) id %= 4000;
  const std::optional<IdLists> allowed[] = {
      std::nullopt, IdLists(1), IdLists{{5, 5, kPadding, 1'000'000, 7}},
      IdLists{even_twice}};
  ForBothSimilarities([&](bool cosine) {
    for (size_t count : {2, 9}) {
      Floats queries = Gaussian(count * kDim, 1);
      for (size_t q = 1; q < count; q += 4)
        std::fill_n(&queries[q * kDim], kDim, 0);
      const Ids best = table.Search(queries, {300, cosine}).ids;
      Asked asked = {25, cosine};
      asked.exclude = IdLists(count);
      for (size_t q = 1; q < count; ++q) {
        Ids& own = (*asked.exclude)[q] = {1'000'000, kPadding, 5, 5};
        for (size_t i = 0; i < 37 * q; i += 2) own.push_back(best[q * 300 + i]);
      }
      for (const auto& allow : allowed) {
        asked.allow = allow;
        EXPECT_TRUE(SearchesExactly(table, queries, asked));
      }
    }
  });
}

TEST(ExactSearchTest, RowsThatGainAnOffsetOrChangeTheirNormsStayExact) {
  constexpr size_t kDim = 16;
  const Floats sizes = Gaussian(9000, 9, 2), queries = Gaussian(9 * kDim, 1);
  ForBothSimilarities([&](bool cosine) {
    NumberedTable table(kDim, Gaussian(9000 * kDim, 0));
    for (int turn = 0; turn < 4; ++turn) {
      for (const Ids& ids :
           {Range(0, 30), Range(30, 4000), Range(4000, 9000)}) {
        Floats rows = Gaussian(ids.size() * kDim, turn + ids[0]);
        for (size_t i = 0; i < rows.size(); ++i) {
          const double x = rows[i], size = std::exp(sizes[ids[i / kDim]]);
          const double changed[] = {x + 50, x * size, std::pow(x, 9),
                                    std::abs(x)};
          rows[i] = changed[turn];
        }
        table.Assign(ids, rows);
        EXPECT_TRUE(SearchesExactly(table, queries, {10, cosine})) << turn;
      }
    }
  });
}

TEST(ExactSearchTest, ScoringAKeyGivesTheBitsThatASearchDoes) {
  constexpr size_t kDim = 37;
  Floats rows = Gaussian(3000 * kDim, 0);
  for (size_t i = 0; i < rows.size(); ++i)
    rows[i] *= std::pow(10, i / kDim % 49 - 30.0);
  NumberedTable table(kDim, rows);
  const Floats queries = Gaussian(6 * kDim, 1);
  ForBothSimilarities([&](bool cosine) {
    const Found found = table.Search(queries, {3002, cosine});
    EXPECT_EQ(table.Score(queries, found.ids, cosine), found.scores);
  });
}

}  // namespace
}  // namespace carls::test
