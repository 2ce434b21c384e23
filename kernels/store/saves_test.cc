// Saves, their changes and the log, also under writers.

#include <atomic>

#include "tests/cpp/random_writes.h"

namespace carls::test {
namespace {

bool HoldsChanges(const std::string& save) {
  return ReadHeader(*SourceOf(save)).base.has_value();
}

TEST(SaveTest, AResumedRunEqualsAnUnbrokenOne) {
  for (Rule rule : kAllRules) {
    for (ValueType type : kAllTypes) {
      TableOptions options =
          Bounded(3, 25, StoreOptions(5, OptimizerOf(rule, 0.1), type));
      options.optimizer.weight_decay = 0.1;
      options.optimizer.clip_norm = 0.1;
      options.initializer = {Initializer::Kind::kUniform, {}, -1, 1};
      TestStore resumed(options);
      options.seed = 7;
      TestStore store(options);
      const auto train = [](TestStore& own, int first) {
        for (int step = first; step < first + 6; ++step) {
          Random random(step);
          Strings keys(100);
          for (std::string& key : keys) key = absl::StrCat(random.Bits() % 80);
          own.Step(keys, Gaussian(500, step));
          own.Run(calls::SetLearningRate{own.Describe().learning_rate * 0.9f});
        }
      };
      train(store, 0);
      train(resumed, 20);
      resumed.Restore(store.Save());
      for (TestStore* own : {&store, &resumed}) train(*own, 6);
      EXPECT_TRUE(resumed.Save() == store.Save());
      EXPECT_GT(store.Describe().evictions, 0);
    }
  }
}

TEST(SaveTest, TablesOfAnyShapeComeBack) {
  for (const auto& [rows, dim] :
       {std::pair(0, 3), {700'000, 1}, {90'000, 67}, {300, 16384}}) {
    TableOptions options = StoreOptions(dim, OptimizerOf(Rule::kAdagrad, 1));
    options.initializer = {Initializer::Kind::kUniform, {}, -1, 1};
    TestStore store(options), copy(options);
    copy.threads = SeveralThreads(3);
    const Strings keys = Numbered(rows);
    store.Add(keys);
    const std::string save = store.Save();
    copy.Restore(save);
    EXPECT_TRUE(copy.Lookup(keys) == store.Lookup(keys));
    EXPECT_TRUE(copy.Save() == save);
  }
}

TEST(SaveTest, ARestoreConvertsBetweenTypesAlsoFromChanges) {
  const Strings keys = Numbered(400);
  for (ValueType saved : kAllTypes) {
    for (ValueType own : kAllTypes) {
      const Optimizer adagrad = OptimizerOf(Rule::kAdagrad, 0.1);
      TestStore source(StoreOptions(5, adagrad, saved)),
          store(StoreOptions(5, adagrad, own));
      source.Assign(keys, Gaussian(2000, 0));
      for (int64_t mark = 1; mark < 4; ++mark) {
        source.Step(Numbered(9), Gaussian(45, mark));
        const std::string save = source.Save({mark, mark - 1});
        ASSERT_EQ(HoldsChanges(save), mark > 1);
        ASSERT_EQ(store.TryRestoreSeries({save}), absl::OkStatus());
        Floats expected = source.Lookup(keys);
        simd::Round(own, expected.data(), expected.size());
        EXPECT_EQ(store.Lookup(keys), expected);
        EXPECT_EQ(store.Slots(keys), source.Slots(keys));
      }
    }
  }
}

TEST(SaveTest, TheRateTheStepAndTheSlotsComeWithTheOptimizersState) {
  for (const bool state : {true, false}) {
    TableOptions options = StoreOptions(1, {Rule::kAdagrad, 2});
    options.seed = 5;
    TestStore source(options), store(StoreOptions(1, {Rule::kAdagrad, 0.5}));
    source.Step({"a"}, {3});
    store.Restore(source.Save(), state);
    store.Step({"a"}, {4});
    EXPECT_FLOAT_EQ(store.Lookup({"a"})[0], state ? -2 - 2 * 0.8 : -2.5);
    EXPECT_EQ(store.Describe().step, 1 + state);
    EXPECT_EQ(store.Describe().seed, 5u);
    EXPECT_EQ(store.Counts({"a"}), Integers{2});
  }
}

TEST(SaveTest, RowsMoveBetweenOptimizersButSlotsDoNot) {
  for (Rule saved : kAllRules) {
    for (Rule own : kAllRules) {
      TestStore source(StoreOptions(2, OptimizerOf(saved, 1))),
          store(StoreOptions(2, OptimizerOf(own, 1)));
      source.Step({"a"}, {1, 2});
      if (saved != own) {
        EXPECT_TRUE(IsRefused(store.TryRestore(source.Save()),
                              "optimizer_state=False"));
      }
      store.Restore(source.Save(), false);
      EXPECT_EQ(store.Lookup({"a"}), source.Lookup({"a"}));
      EXPECT_EQ(store.Slots({"a"}), store.Slots({"unknown"}));
    }
  }
}

TEST(InstantTest, NoWriteOfAnyKindTearsASave) {
  for (const TableOptions& options : VariedOptions()) {
    for (size_t kind = 0; kind < RandomWrites::kKinds; ++kind) {
      TestStore store(options);
      RandomWrites writes(store);
      for (int round = 0; round < 10; ++round) {
        const std::string before = store.Save();
        // A save's first bytes come after its instant, and before its rows.
        int left = 3;
        const std::string during = Written([&](ByteSink sink) {
          const auto write_between = [&](absl::string_view bytes) {
            if (left-- > 0) writes.Write(kind);
            sink(bytes);
          };
          store.Run(calls::Save{{}, write_between});
        });
        ASSERT_TRUE(during == before) << kind;
        writes.Write(round % 5);
      }
    }
  }
}

TEST(InstantTest, NoWriteOfAnyKindTearsAnExport) {
  for (const TableOptions& options : VariedOptions()) {
    TestStore store(options);
    RandomWrites writes(store);
    const auto exported = [&](std::optional<size_t> kind) {
      Strings keys;
      Floats values;
      const auto allocate = [&](int64_t rows) {
        for (int i = 0; kind && i < 3; ++i) writes.Write(*kind);
        keys.resize(rows);
        values.resize(rows * options.dim);
        return values.data();
      };
      const auto call = store.Run(calls::Export{
          allocate, [&](size_t i, Key key) { keys[i] = key; }, 0, true, true});
      keys.insert(keys.end(), call.tags.keys().begin(), call.tags.keys().end());
      return std::tuple(keys, values, call.counts, call.tag_starts);
    };
    for (size_t round = 0; round < 4 * RandomWrites::kKinds; ++round) {
      const auto before = exported({});
      ASSERT_TRUE(exported(round % RandomWrites::kKinds) == before) << round;
    }
  }
}

TEST(InstantTest, ReadersOnOtherThreadsSeeWholeStepsAndNoneIsLost) {
  constexpr int kTrainers = 3, kSteps = 30;
  // Enough for a save to have several blocks.
  const Strings keys = Numbered(20'000);
  TestStore store(StoreOptions(32)), copy(store.options);
  store.Add(keys);
  std::atomic<int> training = kTrainers;
  std::vector<std::thread> trainers;
  for (int i = 0; i < kTrainers; ++i) {
    trainers.emplace_back([&] {
      for (int step = 0; step < kSteps; ++step)
        store.Step(keys, Floats(keys.size() * 32, 1));
      --training;
    });
  }
  for (bool last = false; !last;) {
    last = training == 0;
    const Floats read = store.Lookup(keys);
    EXPECT_TRUE(read == Floats(read.size(), read[0]));
    copy.Restore(store.Save());
    EXPECT_TRUE(copy.Lookup(keys) ==
                Floats(read.size(), -copy.Describe().step));
  }
  for (std::thread& trainer : trainers) trainer.join();
  EXPECT_TRUE(copy.Counts(keys) == Integers(keys.size(), kTrainers * kSteps));
}

TEST(LineageTest, ChangesCarryEveryWriteOneByOneOrAllAtOnce) {
  for (const TableOptions& options : VariedOptions()) {
    TestStore store(options), follower(options);
    RandomWrites writes(store);
    Strings series;
    int changes = 0;
    for (int64_t mark = 1; mark <= 300; ++mark) {
      for (int64_t i = 0; i < mark % 3; ++i) writes.Write(writes.NextKind());
      const std::string save = store.Save({mark, mark - 1});
      HoldsChanges(save) ? void(++changes) : series.clear();
      series.push_back(save);
      ASSERT_EQ(follower.TryRestoreSeries({save}), absl::OkStatus());
      ASSERT_TRUE(follower.Save() == store.Save()) << mark;
      if (mark % 10 != 0) continue;
      TestStore fresh(options);
      ASSERT_EQ(fresh.TryRestoreSeries(series), absl::OkStatus());
      ASSERT_TRUE(fresh.Save() == store.Save()) << mark;
    }
    EXPECT_GT(changes, 200);
  }
}

TEST(LineageTest, ChangesFitOnlyTheStateThatTheyFollow) {
  TestStore store, follower;
  store.Add(Numbered(300));
  Strings saves;
  for (int64_t mark = 1; mark <= 3; ++mark) {
    store.Step({"k0"}, {1});
    saves.push_back(store.Save({mark, mark - 1}));
  }
  EXPECT_TRUE(absl::IsFailedPrecondition(follower.TryRestore(saves[1])));
  EXPECT_TRUE(
      absl::IsDataLoss(follower.TryRestoreSeries({saves[0], saves[2]})));
  EXPECT_EQ(follower.Describe().rows, 0);
  ASSERT_EQ(follower.TryRestoreSeries({saves[0]}), absl::OkStatus());
  EXPECT_TRUE(
      absl::IsFailedPrecondition(follower.TryRestoreSeries({saves[2]})));
  follower.Tag({"k1"}, {"own"});
  EXPECT_TRUE(
      absl::IsFailedPrecondition(follower.TryRestoreSeries({saves[1]})));
}

TEST(LineageTest, ASaveIsWholeUnlessItsBaseIsKnownAndChangesAreSmaller) {
  TestStore store;
  store.Add(Numbered(300));
  store.Save({1});
  store.Save({2, 0, 0, true, /*remember=*/false});
  store.Count({"k0"});
  EXPECT_TRUE(HoldsChanges(store.Save({0, 1})));
  EXPECT_FALSE(HoldsChanges(store.Save({0, 2})));
  EXPECT_FALSE(HoldsChanges(store.Save({0, 1, /*spent=*/6000})));
  store.Count(Numbered(250));
  EXPECT_FALSE(HoldsChanges(store.Save({0, 1})));
}

TEST(LineageTest, TagsCountsAndDatesCostSixteenBytesARow) {
  constexpr size_t kRows = 1000;
  TestStore store(Bounded(1, 2 * kRows, StoreOptions(256)));
  TestStore follower(Bounded(1, 2 * kRows, StoreOptions(256)));
  const Strings keys = Numbered(kRows);
  store.Add(keys);
  store.Count(keys);
  int64_t mark = 1;
  ASSERT_EQ(follower.TryRestoreSeries({store.Save({mark})}), absl::OkStatus());
  const auto expect_cheap = [&] {
    ++mark;
    const std::string save = store.Save({mark, mark - 1});
    // Four more for its place in the order of use, and for its tag.
    EXPECT_LT(save.size(), kRows * 24 + 1000);
    ASSERT_EQ(follower.TryRestoreSeries({save}), absl::OkStatus());
    EXPECT_TRUE(follower.Save() == store.Save());
  };
  store.Tag(keys, {"stocked"});
  expect_cheap();
  store.Add(Strings(keys.rbegin(), keys.rend()));
  expect_cheap();
  store.Run(calls::ScaleCounts{3});
  expect_cheap();
  store.Run(calls::SetClock{7});
  expect_cheap();
}

TEST(LogTest, AReplayGivesTheSameTableAndCanBeLoggedOnFrom) {
  for (const TableOptions& options : VariedOptions()) {
    TestStore store(options), replayed(options);
    RandomWrites writes(store);
    int changes = 0;
    for (int64_t mark = 1; mark <= 300; ++mark) {
      // The first entry is a whole table.
      const size_t kind = mark == 1 ? 1 : writes.NextKind();
      writes.Write(kind);
      const auto* step = kind == RandomWrites::kStep ? &writes.step() : nullptr;
      const std::string entry = Written(
          [&](ByteSink sink) { store.local.Log(mark, mark - 1, step, sink); });
      changes += HoldsChanges(entry);
      replayed.local.Replay(*SourceOf(entry), step, {});
      ASSERT_TRUE(replayed.Save() == store.Save()) << mark;
      const std::string next = Written([&](ByteSink sink) {
        replayed.local.Log(mark + 1, mark, nullptr, sink);
      });
      ASSERT_EQ(ReadHeader(*SourceOf(next)).rows, 0);
    }
    EXPECT_GT(changes, 250);
  }
}

TEST(LogTest, AnEarlierReleasesMultipleOfARowReplays) {
  TestStore store(StoreOptions(2));
  store.Assign({"a"}, {6, 8});
  Gradient gradient = store.OfNegatives({"a"}, {Term::kOwnRow, 0.25}, {});
  const calls::Apply step = {{&gradient, 1}};
  const std::string entry =
      Written([&](ByteSink sink) { store.local.Log(2, 1, &step, sink); });
  store.local.Replay(*SourceOf(entry), &step, {});
  EXPECT_TRUE(AreClose(store.Lookup({"a"}), Doubles{4.5, 6}));
  TestStore empty(store.options);
  EXPECT_TRUE(absl::IsDataLoss(
      STATUS_OF(empty.local.Replay(*SourceOf(entry), &step, {}))));
}

}  // namespace
}  // namespace carls::test
