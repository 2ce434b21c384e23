// A search for less than full recall keeps its promise.

#include "kernels/base/cancellation.h"
#include "tests/cpp/brute_force.h"

namespace carls::test {
namespace {

constexpr size_t kColumns = 24, kSize = 60'000;
// What chance may take off the recall of some hundred queries.
constexpr double kTolerance = 0.01;

// Rows near a curved surface of few dimensions, with norms that differ, as
// trained ones are.
Floats Clustered(size_t count, uint64_t seed, uint64_t topics = 0) {
  const Floats axes = Gaussian(5 * kColumns, 1000 + topics);
  const Floats hidden = Gaussian(6 * count, seed);
  Floats rows = Gaussian(count * kColumns, ~seed, 0.1);
  for (size_t r = 0; r < count; ++r) {
    const double size = std::exp(0.15 * hidden[6 * r + 5]);
    for (size_t i = 0; i < kColumns; ++i) {
      float& value = rows[r * kColumns + i];
      value =
          (value + std::sin(Dot(&hidden[6 * r], &axes[5 * i], 5) / 2)) * size;
    }
  }
  return rows;
}

const Floats& TrainedRows() {
  static const Floats rows = Clustered(kSize, 1);
  return rows;
}

// The recall, of keys that must be distinct and have their scores, in order.
double Delivered(NumberedTable& table, const Floats& queries, Asked asked,
                 bool one_by_one = false) {
  const size_t k = asked.k, step = one_by_one ? table.dim() : queries.size();
  Found found;
  for (size_t first = 0; first < queries.size(); first += step) {
    const auto [ids, scores] = table.Search({&queries[first], step}, asked);
    found.ids.insert(found.ids.end(), ids.begin(), ids.end());
    found.scores.insert(found.scores.end(), scores.begin(), scores.end());
  }
  EXPECT_EQ(table.Score(queries, found.ids, asked.cosine), found.scores);
  asked.recall = 1;
  const Ids exact = table.Search(queries, asked).ids;
  double hits = 0;
  bool sound = true;
  for (size_t first = 0; first < exact.size(); first += k) {
    const float* scores = &found.scores[first];
    Ids own(&found.ids[first], &found.ids[first] + k);
    std::sort(own.begin(), own.end());
    sound &= std::is_sorted(scores, scores + k, std::greater<>());
    for (size_t i = 0; i < k; ++i) {
      hits += std::binary_search(own.begin(), own.end(), exact[first + i]);
      sound &=
          (found.ids[first + i] == kPadding) == (exact[first + i] == kPadding);
      sound &= i == 0 || own[i] == kPadding || own[i] != own[i - 1];
    }
  }
  EXPECT_TRUE(sound) << "An answer is out of order, short, or repeats a key.";
  return hits / exact.size();
}

// Searches until the table has audits enough to leave rows out.
void Settle(NumberedTable& table, const Asked& asked) {
  for (int seed = 100; seed < 103; ++seed)
    table.Search(Clustered(700, seed), asked);
  EXPECT_GE(table.Describe().search_recall, asked.recall);
  EXPECT_LT(table.Describe().search_recall, 1);
}

// Calls `body` with a settled table, and the request that it is settled for.
void WithSettledTables(
    absl::FunctionRef<void(NumberedTable&, Asked)> body,
    const TableOptions& options = NumberedOptions(kColumns)) {
  ForBothSimilarities([&](bool cosine) {
    NumberedTable table(options);
    table.Assign(Range(0, kSize), TrainedRows());
    Settle(table, {20, cosine, 0.9});
    body(table, {20, cosine, 0.9});
  });
}

TEST(RecallTest, ItIsDeliveredAndEstimated) {
  const Floats earlier = Clustered(1500, 3), queries = Clustered(1500, 2);
  ForBothSimilarities([&](bool cosine) {
    for (size_t k : {1, 10, 200}) {
      NumberedTable table(kColumns, TrainedRows());
      for (float recall : {0.5f, 0.8f, 0.95f, 0.99f}) {
        SCOPED_TRACE(::testing::Message()
                     << "k " << k << ", recall " << recall);
        table.Search(earlier, {k, cosine, recall});
        const double found = Delivered(table, queries, {k, cosine, recall});
        EXPECT_GE(found, recall - kTolerance);
        EXPECT_GE(table.Describe().search_recall, recall);
        EXPECT_LE(table.Describe().search_recall, found + 0.04);
        EXPECT_TRUE(found < 1 || recall > 0.8f) << "It left nothing out.";
      }
    }
  });
}

TEST(RecallTest, QueriesOfANewKindGetItAtOnce) {
  Floats positive = Clustered(600, 3), opposite = Clustered(600, 4);
  for (float& value : positive) value = std::abs(value);
  for (float& value : opposite) value = -value;
  for (bool one_by_one : {false, true}) {
    WithSettledTables([&](NumberedTable& table, Asked asked) {
      for (const Floats& queries : {Gaussian(600 * kColumns, 0),
                                    Clustered(600, 2, 1), positive, opposite})
        EXPECT_GE(Delivered(table, queries, asked, one_by_one),
                  0.9 - kTolerance);
    });
  }
}

// Gives a table a second thread, which works only when it is told to.
class LaterThread {
 public:
  explicit LaterThread(NumberedTable& table) {
    table.threads = Threads(2, [this](auto task) { tasks_.push_back(task); });
  }
  void Work() {
    for (const auto& task : std::exchange(tasks_, {})) task();
  }

 private:
  std::vector<std::function<void()>> tasks_;
};

// Makes queries near the ten of a thousand that the table answers worst.
class HardTopics {
 public:
  HardTopics(NumberedTable& table, const Asked& asked) {
    table.Search(Clustered(20'000, 2), asked);
    const Floats tried = Clustered(1000, 3);
    for (auto row = tried.begin(); row != tried.end(); row += kColumns) {
      const Floats query(row, row + kColumns);
      topics_.emplace_back(Delivered(table, query, asked), query);
    }
    std::sort(topics_.begin(), topics_.end());
  }
  Floats Next(size_t count) {
    Floats queries = Gaussian(count * kColumns, ++seed_, 0.01);
    for (size_t i = 0; i < queries.size(); ++i)
      queries[i] += topics_[i / kColumns % 10].second[i % kColumns];
    return queries;
  }

 private:
  std::vector<std::pair<double, Floats>> topics_;
  uint64_t seed_ = 0;
};

TEST(RecallTest, ItReturnsSoonAfterTheTrafficNarrowsToHardTopics) {
  WithSettledTables([&](NumberedTable& table, Asked asked) {
    HardTopics hard(table, asked);
    EXPECT_LT(Delivered(table, hard.Next(100), asked, true), 0.85);
    Delivered(table, hard.Next(1400), asked, true);
    EXPECT_GE(Delivered(table, hard.Next(500), asked, true), 0.9 - kTolerance);
  });
}

TEST(RecallTest, SingleQueriesAreAuditedAfterTheirCallsWithTheirFilters) {
  NumberedTable table(kColumns, TrainedRows());
  table.Tag(Range(0, kSize, 2), "half");
  Asked asked = {20, true, 0.9};
  asked.with_tags = TagLists{{"half"}};
  HardTopics hard(table, asked);
  LaterThread later(table);
  Delivered(table, hard.Next(1500), asked, true);
  EXPECT_LT(Delivered(table, hard.Next(500), asked, true), 0.87);
  for (int turn = 0; turn < 150; ++turn) {
    Delivered(table, hard.Next(10), asked, true);
    table.Assign(Range(turn, turn + 1), Clustered(1, turn));
    later.Work();
  }
  EXPECT_GE(Delivered(table, hard.Next(500), asked, true), 0.9 - kTolerance);

  // One thread would keep all searches waiting for long.
  Delivered(table, Clustered(1000, 4), asked, true);
  table.Assign(Range(kSize, kSize + 9000), Clustered(9000, 5));
  const int64_t bytes = table.Describe().index_bytes;
  later.Work();
  EXPECT_EQ(table.Describe().index_bytes, bytes) << "An audit made an index.";
}

TEST(RecallTest, ABatchOfDotProductsWithinATopicIsSearchedExactly) {
  WithSettledTables([](NumberedTable& table, Asked asked) {
    Ids topic;
    for (size_t row = 0; row < kSize; ++row) {
      const float* values = &TrainedRows()[row * kColumns];
      if (values[0] > 0.2) topic.push_back(row);
    }
    ASSERT_GT(topic.size(), kSize / 4) << "Fewer are searched as a list.";
    table.Tag(topic, "topic");
    table.Tag(Range(0, kSize, 2), "half");
    for (const char* tag : {"topic", "half"}) {
      asked.with_tags = TagLists{{tag}};
      for (int seed : {1, 2, 3}) table.Search(Clustered(700, seed), asked);
      EXPECT_EQ(table.Describe().search_recall == 1,
                *tag == 't' && !asked.cosine)
          << tag;
    }
  });
}

TEST(RecallTest, AnIndexForTheCosineGoesOnToServeTheDotProduct) {
  NumberedTable table(kColumns, TrainedRows());
  const Floats queries = Clustered(800, 2);
  for (bool cosine : {true, false, true}) {
    Settle(table, {20, cosine, 0.9});
    EXPECT_GE(Delivered(table, queries, {20, cosine, 0.9}), 0.9 - kTolerance);
    EXPECT_TRUE(SearchesExactly(table, Clustered(8, 3), {20, cosine}));
  }
}

TEST(RecallTest, SearchesAfterAWriteAreRightAndDoNotWaitForALongBatch) {
  WithSettledTables([&](NumberedTable& table, Asked asked) {
    const Floats queries = Clustered(300, 2), batch = Clustered(1000, 3);
    const Asked exact = {20, asked.cosine};
    const Ids before = table.Search(batch, exact).ids;
    bool interrupted = false;
    // The batch stands still in here, so to wait for it would be for ever.
    Cancellation midway([&] {
      if (std::exchange(interrupted, true)) return false;
      std::thread([&] {
        table.Assign(Range(0, 300), queries);
        table.Assign(Range(kSize, kSize + 300), Clustered(300, 4));
        EXPECT_TRUE(SearchesExactly(table, Clustered(8, 2), exact));
        table.Remove(Range(1000, kSize, 40));
        EXPECT_TRUE(SearchesExactly(table, Clustered(40, 2), exact));
        EXPECT_GE(Delivered(table, queries, asked, true), 0.9 - kTolerance);
      }).join();
      return false;
    });
    table.threads = Threads().With(&midway);
    EXPECT_EQ(table.Search(batch, exact).ids, before);
    EXPECT_TRUE(interrupted);
    EXPECT_TRUE(SearchesExactly(table, Clustered(8, 2), exact));
  });
}

TEST(RecallTest, FiltersGetItAndPassNoOtherKey) {
  const Floats queries = Clustered(800, 2);
  std::vector<std::pair<std::string, Ids>> sides = {
      {"one side", {}},
      {"a corner", {}},
      {"half", Range(0, kSize, 2)},
      {"tenth", Range(1, kSize, 10)},
      {"rare", Range(0, kSize, 5000)}};
  for (size_t id = 0; id < kSize; ++id) {
    const float* row = &TrainedRows()[id * kColumns];
    if (row[0] > 0) sides[0].second.push_back(id);
    if (row[0] > 0.3 && row[1] > 0.3) sides[1].second.push_back(id);
  }
  WithSettledTables([&](NumberedTable& table, Asked asked) {
    for (const auto& [tag, ids] : sides) {
      table.Tag(ids, tag);
      asked.with_tags = TagLists{{tag}};
      for (int turn = 0; turn < 2; ++turn)
        EXPECT_GE(Delivered(table, queries, asked), 0.9 - kTolerance) << tag;
      for (int64_t id : table.Search(queries, asked).ids)
        ASSERT_TRUE(id == kPadding ||
                    std::binary_search(ids.begin(), ids.end(), id));
    }
    const Ids best = table.Search(queries, {150, asked.cosine}).ids;
    asked.with_tags.reset();
    asked.exclude.emplace();
    for (auto own = best.begin(); own != best.end(); own += 150)
      asked.exclude->emplace_back(own, own + 150);
    for (int turn = 0; turn < 2; ++turn)
      EXPECT_GE(Delivered(table, queries, asked), 0.9 - kTolerance);
  });
}

TEST(RecallTest, ItHoldsWhileTheRowsDrift) {
  Floats goals = Clustered(kSize, 5, 1);
  for (size_t i = 0; i < goals.size(); ++i)
    goals[i] *= 0.3 + 2.7 * i / goals.size();
  WithSettledTables([&](NumberedTable& table, Asked asked) {
    Random random(0);
    Ids ids(64);
    for (int step = 1; step <= 10'000; ++step) {
      for (int64_t& id : ids) id = random.Bits() % kSize;
      Floats gradients = table.Lookup(ids);
      for (size_t i = 0; i < gradients.size(); ++i)
        gradients[i] = (gradients[i] -
                        goals[ids[i / kColumns] * kColumns + i % kColumns]) /
                       2;
      table.Train(ids, gradients);
      if (step % 250 > 0) continue;
      const int topics = step > 5000;
      table.Search(Clustered(16, step, topics), asked);
      if (step % 1000 > 0) continue;
      EXPECT_GE(Delivered(table, Clustered(600, step, topics), asked),
                0.9 - kTolerance);
    }
    EXPECT_TRUE(SearchesExactly(table, Clustered(8, 0, 1), {20, asked.cosine}));
  });
}

TEST(RecallTest, ItHoldsInLittleMemoryAfterGrowthEvictionAndRemoval) {
  TableOptions options = NumberedOptions(kColumns);
  options.max_size = kSize + 9000;
  const Floats queries = Clustered(900, 2);
  WithSettledTables(
      [&](NumberedTable& table, Asked asked) {
        const auto check = [&] {
          for (int turn = 0; turn < 2; ++turn)
            EXPECT_GE(Delivered(table, queries, asked), 0.9 - kTolerance);
          EXPECT_TRUE(
              SearchesExactly(table, Clustered(8, 2), {20, asked.cosine}));
          const Stats stats = table.Describe();
          const int64_t codes = stats.rows * kColumns;
          EXPECT_GT(stats.index_bytes, codes);
          EXPECT_LT(stats.index_bytes, codes + 24 * stats.rows + 300'000);
        };
        for (size_t first = kSize; first < kSize + 40'000; first += 5000) {
          table.Assign(Range(first, first + 5000), Clustered(5000, first, 1));
          table.Search(Clustered(4, 2), asked);
        }
        check();
        table.Remove(Range(0, 2 * kSize, 2));
        check();
      },
      options);
}

TEST(RecallTest, ARowIsFoundAMomentAfterItIsChangedOrAdded) {
  InParallel(2, [](size_t added) {
    NumberedTable table(kColumns, TrainedRows());
    const Asked asked = {20, true, 0.9};
    Settle(table, asked);
    const Ids written = Range(added * kSize, added * kSize + 3000);
    table.Assign(written, Clustered(3000, 7));
    const auto share_found = [&](const Ids& ids) {
      const Ids found = table.Search(table.Lookup(ids), asked).ids;
      double count = 0;
      for (size_t q = 0; q < ids.size(); ++q) count += found[20 * q] == ids[q];
      return count / ids.size();
    };
    const double share = share_found(written);
    EXPECT_GE(share, std::max(0.9, share_found(Range(5000, 15'000)) - 0.02));
  });
}

TEST(RecallTest, AwkwardRowsGetItAndStayExactBesideAnIndex) {
  constexpr size_t kDim = 12;
  ForBothSimilarities([](bool cosine) {
    for (const char* kind : kAwkwardKinds) {
      SCOPED_TRACE(kind);
      NumberedTable table(kDim, AwkwardRows(kind, 20'000, kDim, 0));
      Floats queries;
      for (int seed = 1; seed < 4; ++seed) {
        queries = Joined(
            {AwkwardRows(kind, 99, kDim, seed), Gaussian(500 * kDim, seed)});
        EXPECT_GE(Delivered(table, queries, {10, cosine, 0.9}),
                  0.9 - kTolerance);
        table.Assign(Range(0, 20'000, 4),
                     AwkwardRows(kind, 5000, kDim, 9 + seed));
      }
      EXPECT_TRUE(SearchesExactly(
          table, Floats(&queries[90 * kDim], &queries[110 * kDim]),
          {10, cosine}));
    }
  });
}

TEST(RecallTest, RowsWhoseRoundingErrorsAllPointAwayFromTheQueriesAreFound) {
  // The coarse codes round the small values, which decide the order, to zero.
  constexpr size_t kDim = 128;
  Random random(0);
  Floats rows;
  for (int r = 0; r < 20'000; ++r) {
    const double size = 0.06 * random.Uniform();
    for (size_t i = 0; i < kDim; ++i)
      rows.push_back(size * (0.9 + 0.1 * random.Uniform()));
    rows[r * kDim + random.Bits() % 8] = 1;
  }
  NumberedTable table(kDim, rows);
  Floats queries;
  for (int seed = 0; seed < 3; ++seed) {
    for (float& value : queries = Gaussian(200 * kDim, seed, 0.3)) value += 1;
    EXPECT_GE(Delivered(table, queries, {10, false, 0.9}, true),
              0.9 - kTolerance);
  }
  queries.resize(kDim);
  EXPECT_TRUE(SearchesExactly(table, queries, {10}));
}

TEST(RecallTest, EveryInstructionSetBuildsAnIndexOnSeveralThreads) {
  OnEachInstructionSet([] {
    NumberedTable table(kColumns, TrainedRows());
    table.threads = SeveralThreads(3);
    Settle(table, {20, false, 0.9});
    const double found = Delivered(table, Clustered(800, 2), {20, false, 0.9});
    EXPECT_GE(found, 0.9 - kTolerance);
    EXPECT_LT(found, 1);
  });
}

TEST(RecallTest, ASmallTableIsSearchedExactly) {
  NumberedTable table(kColumns, Clustered(3000, 1));
  EXPECT_EQ(Delivered(table, Clustered(900, 2), {10, false, 0.1}), 1);
  EXPECT_EQ(table.Describe().search_recall, 1);
}

}  // namespace
}  // namespace carls::test
