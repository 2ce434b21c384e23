// Searches of a table with biases.

#include "tests/cpp/brute_force.h"

namespace carls::test {
namespace {

class BiasedTable : public NumberedTable {
 public:
  explicit BiasedTable(size_t dim, ValueType type = ValueType::kFloat32)
      : NumberedTable([&] {
          TableOptions options = NumberedOptions(dim);
          options.value_type = type;
          options.bias = true;
          return options;
        }()) {}

  void Put(const Ids& ids, const Floats& values, const Floats& biases) {
    end_ = std::max(end_, ids.back() + 1);
    Floats rows;
    for (size_t i = 0; i < ids.size(); ++i) {
      rows.insert(rows.end(), &values[i * dim()], &values[i * dim()] + dim());
      rows.push_back(biases[i]);
    }
    Run(calls::Assign{{KeysOf(ids), rows, {}, {}, 0, true}});
  }

  void SetTemperature(float temperature) {
    Gradient gradient;
    gradient.temperature = temperature;
    Apply(std::move(gradient));
  }

  // The search against the score of every key, which no screen has seen.
  void ExpectExact(const Floats& queries, const Asked& asked) {
    const Found found = Search(queries, asked);
    const Ids ids = asked.allow ? asked.allow->front() : Range(0, end_);
    for (size_t q = 0; q < queries.size() / dim(); ++q) {
      const Floats query(&queries[q * dim()], &queries[q * dim()] + dim());
      const Floats scores = Score(query, ids, asked.cosine);
      std::vector<std::pair<float, int64_t>> all;
      for (size_t i = 0; i < ids.size(); ++i)
        all.emplace_back(-scores[i], ids[i]);
      std::partial_sort(all.begin(), all.begin() + asked.k, all.end());
      for (size_t i = 0, at = q * asked.k; i < asked.k; ++i, ++at)
        ASSERT_EQ(std::pair(-found.scores[at], found.ids[at]), all[i])
            << "query " << q << ", cosine " << asked.cosine;
    }
  }

  double Recall(const Floats& queries, Asked asked) {
    const Ids found = Search(queries, asked).ids;
    asked.recall = 1;
    const Ids exact = Search(queries, asked).ids;
    double hits = 0;
    for (size_t i = 0; i < exact.size(); ++i)
      hits += std::count(&found[i - i % asked.k],
                         &found[i - i % asked.k] + asked.k, exact[i]);
    return hits / exact.size();
  }

 private:
  int64_t end_ = 0;  // Of the keys so far.
};

TEST(BiasedSearchTest, AScoreIsTheSimilarityOverTheTemperaturePlusTheBias) {
  BiasedTable table(2);
  table.Put({0, 1}, {3, 4, 0, 0}, {-1, 2});
  table.SetTemperature(0.5);
  EXPECT_EQ(table.Score({2, 0}, {0, 1}, false), (Floats{11, 2}));
  EXPECT_TRUE(AreClose(table.Score({2, 0}, {0, 1}, true), Doubles{0.2, 2}));
}

TEST(BiasedSearchTest, EveryInstructionSetAndValueTypeSearchesExactly) {
  const Ids ids = Range(0, 5001);
  for (const auto& [dim, type] : {std::pair(1, 0), {64, 1}, {67, 2}}) {
    OnEachInstructionSet([&, dim = dim, type = type] {
      BiasedTable table(dim, static_cast<ValueType>(type));
      table.Put(ids, Gaussian(ids.size() * dim, 0, 0.2),
                Gaussian(ids.size(), 1, 2));
      table.SetTemperature(0.1);
      for (bool cosine : {true, false}) {
        Asked asked = {10, cosine};
        table.ExpectExact(Gaussian(dim, 2), asked);
        table.ExpectExact(Gaussian(9 * dim, 2), asked);
        asked.allow = {Range(0, 5001, 5)};
        table.ExpectExact(Gaussian(25 * dim, 2), asked);
      }
    });
  }
}

TEST(BiasedSearchTest, RowsBiasesAndQueriesOfAnySizeAreSearchedExactly) {
  constexpr size_t kDim = 20;
  const Ids ids = Range(0, 4200);
  Floats queries = Gaussian(5 * kDim, 2);
  const float sizes[] = {1, 0, 1e-7, 1e-38, 1e20};
  for (size_t i = 0; i < queries.size(); ++i) queries[i] *= sizes[i / kDim];
  for (const char* kind : {"near twins", "all sizes", "mostly zero rows"}) {
    for (const auto& [mean, deviation] : {std::pair(0.f, 0.f),
                                          {0, 1e-20},
                                          {0, 3},
                                          {1e6, 1},
                                          {-1e38, 1e36},
                                          {0, 5e37}}) {
      SCOPED_TRACE(::testing::Message()
                   << kind << ", " << mean << " ± " << deviation);
      Floats biases = Gaussian(ids.size(), 1, deviation);
      for (float& bias : biases) bias += mean;
      BiasedTable table(kDim);
      table.Put(ids, AwkwardRows(kind, ids.size(), kDim, 0), biases);
      for (bool cosine : {true, false}) {
        for (size_t q = 0; q < std::size(sizes); ++q)
          table.ExpectExact(
              Floats(&queries[q * kDim], &queries[q * kDim] + kDim),
              {20, cosine});
      }
    }
  }
}

TEST(BiasedSearchTest, TheRecallHoldsAsBiasesChangeAndRowsGo) {
  constexpr size_t kDim = 12, kRows = 40'000;
  ForBothSimilarities([&](bool cosine) {
    BiasedTable table(kDim);
    table.SetTemperature(0.1);
    const Floats rows = Gaussian(kRows * kDim, 0, 0.3);
    for (int round = 1; round <= 2; ++round) {
      table.Put(Range(0, kRows), rows, Gaussian(kRows, round, 1.5));
      table.Remove(Range(round, kRows, 7));
      table.Tag(Range(0, kRows, 2), "even");
      table.ExpectExact(Gaussian(3 * kDim, 5, 0.3), {10, cosine});
      Asked asked = {10, cosine, 0.9};
      if (round == 2) asked.with_tags = {{"even"}};
      table.Search(Gaussian(1000 * kDim, 3, 0.3), asked);
      const double recall = table.Recall(Gaussian(600 * kDim, 4, 0.3), asked);
      EXPECT_GE(recall, 0.89);
      EXPECT_LT(recall, 1) << "It left nothing out.";
    }
  });
}

}  // namespace
}  // namespace carls::test
