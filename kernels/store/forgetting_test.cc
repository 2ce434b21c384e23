// Which keys get rows, and which lose them.

#include <list>
#include <map>
#include <set>

#include "tests/cpp/test_store.h"

namespace carls::test {
namespace {

TEST(AdmissionTest, AKeyGetsItsRowWithTheStepThatCountsItOftenEnough) {
  TestStore store(Bounded(3, {}));
  for (const float expected : {0, 0, -1, -2}) {
    store.Step({"a"}, {1});
    EXPECT_EQ(store.Lookup({"a"})[0], expected);
    EXPECT_EQ(store.Describe().rows, expected != 0);
  }
  EXPECT_EQ(store.Counts({"a"}), Integers{4});
  EXPECT_EQ(store.Describe().admissions, 1);
}

TEST(AdmissionTest, EveryCountedOccurrenceInAStepCounts) {
  TestStore store(Bounded(3, {}));
  Gradient step[] = {
      GradientOf({"a", "b"}, {1, 1}, false),
      GradientOf({"a", "a", "b", "b", "c", "c", "c"}, Floats(7, 1)),
      GradientOf({"a"}, {1})};
  store.Run(calls::Apply{absl::MakeSpan(step)});
  EXPECT_EQ(store.Counts({"a", "b", "c"}), (Integers{3, -1, 3}));
  EXPECT_EQ(store.Lookup({"a", "b", "c"}), (Floats{-4, 0, -3}));
}

TEST(AdmissionTest, AddAndAssignBypassItAndARemovedKeyStartsOver) {
  TestStore store(Bounded(2, {}));
  store.Add({"a"});
  store.Assign({"b"}, {0});
  for (int i = 0; i < 2; ++i) store.Count({"c"});
  EXPECT_EQ(store.Stored(), (Strings{"a", "b", "c"}));
  store.Remove({"c"});
  store.Count({"c"});
  EXPECT_EQ(store.Stored(), (Strings{"a", "b"}));
}

TEST(AdmissionTest, TheSketchForgetsRareKeysAndAdmitsFewByMistake) {
  // Four million keys in the default sketch, and the same crowd in a small one.
  for (const int64_t share : {1, 64}) {
    TableOptions options = Bounded(2, {});
    options.sketch_bytes /= share;
    TestStore store(options);
    store.Count({"rare"});
    const int64_t empty = store.Describe().bytes, batch = 100'000 / share;
    for (int64_t step = 0; step < 40; ++step) {
      store.Count(Numbered(batch, step * batch));
      if (step == 1) store.Count({"k5"});
    }
    const Stats stats = store.Describe();
    EXPECT_LT(stats.rows, 0.01 * 40 * batch);
    EXPECT_LT(stats.bytes, empty + options.sketch_bytes + 100 * stats.rows);
    store.Count({"rare"});
    EXPECT_EQ(store.Counts({"k5", "rare"}), (Integers{2, -1}));
  }
}

TEST(AdmissionTest, ASketchOfAnySizeTakesTheSavedCounts) {
  TableOptions options = Bounded(3, {});
  options.sketch_bytes = 1 << 14;
  TestStore source(options);
  for (int i = 0; i < 2; ++i) source.Count(Numbered(20));
  for (int64_t bytes : {1 << 12, 1 << 14, 1 << 16}) {
    options.sketch_bytes = bytes;
    TestStore store(options);
    store.Restore(source.Save());
    store.Count(Numbered(21));
    EXPECT_EQ(store.Describe().rows, 20);
  }
}

TEST(EvictionTest, TheRowsUsedLongestAgoGoFirst) {
  TestStore store(Bounded(1, 50));
  Random random(0);
  const auto some = [&](size_t count) {
    Strings keys(count);
    for (std::string& key : keys) key = absl::StrCat(random.Bits() % 150);
    return keys;
  };
  std::list<std::string> recent;
  int64_t evictions = 0;
  for (int round = 0; round < 1000; ++round) {
    const Strings keys = some(round % 50 == 0 ? 120 : 12);
    const int use = random.Bits() % 3;
    use == 0   ? store.Add(keys)
    : use == 1 ? store.Assign(keys, Floats(keys.size()))
               : store.Count(keys);
    for (const std::string& key : keys) {
      recent.remove(key);
      recent.push_back(key);
    }
    for (; recent.size() > 50; ++evictions) recent.pop_front();
    // None of these is a use.
    store.Step(GradientOf(some(2), {1, 1}, false));
    store.Step(store.OfNegatives({recent.front()}, {0, 1}, {1}));
    store.Tag(some(2), {"tag"});
    const Strings removed = some(2);
    store.Remove(removed);
    for (const std::string& key : removed) recent.remove(key);

    Strings expected(recent.begin(), recent.end());
    std::sort(expected.begin(), expected.end());
    ASSERT_EQ(store.Stored(), expected);
    ASSERT_EQ(store.Describe().evictions, evictions);
  }
}

TEST(EvictionTest, OneCallMayBringManyTimesMaxSize) {
  TestStore store(Bounded(1, 10)), small(Bounded(1, 2));
  store.Add(Numbered(20'000));
  EXPECT_EQ(store.Stored(), Numbered(10, 19'990));
  store.Add({"k19991"});
  small.Restore(store.Save());
  EXPECT_EQ(small.Stored(), (Strings{"k19991", "k19999"}));
}

TEST(EvictionTest, ARestoreKeepsTheRowsUsedLastOrElseTheMostCounted) {
  for (const bool ordered : {false, true}) {
    TestStore source(ordered ? Bounded(1, 9) : StoreOptions()),
        store(Bounded(1, 2));
    for (const Strings& keys : std::vector<Strings>{
             {"hot"}, {"hot", "x", "x"}, {"hot", "y"}, {"hot"}})
      source.Count(keys);
    store.Restore(source.Save());
    EXPECT_EQ(store.Stored(), (Strings{"hot", ordered ? "y" : "x"}));
    EXPECT_EQ(store.Describe().evictions, 1);
  }
}

TEST(EvictionTest, TheGradientOfAnEvictedNegativeIsDroppedAndAMovedOnesIsNot) {
  TestStore store(Bounded(1, 3));
  store.Add({"evicted", "removed", "moved"});
  Gradient gradient = store.OfNegatives({"evicted", "moved"}, {0, 1}, {1});
  store.Add({"heir"});
  store.Remove({"removed"});
  store.Step(std::move(gradient));
  EXPECT_EQ(store.Stored(), (Strings{"heir", "moved"}));
  EXPECT_EQ(store.Lookup({"heir", "moved"}), (Floats{0, -1}));
}

TEST(EvictionTest, WhatDerivesFromTheRowsFollowsEveryWrite) {
  TestStore store(Bounded(1, 3));
  const auto best_and_weight = [&] {
    std::string best;
    const float query = 1;
    float score;
    const int64_t none[] = {0, 0};
    calls::Search search = {{{&query, 1}, 1, false, {KeyLists{{}, none}}},
                            [&](size_t, Key key) { best = key; },
                            {&score, 1}};
    store.Run(search);
    return absl::StrCat(
        best, " ",
        store.Run(calls::Weigh{{Sampler::Distribution::kFrequency, 1}, {}, {}})
            .total);
  };
  store.Assign({"a", "b", "c"}, {3, 2, 1}, {10, 20, 30});
  const std::string start = store.Save();
  EXPECT_EQ(best_and_weight(), "a 63");
  store.Add({"d"});
  EXPECT_EQ(best_and_weight(), "b 53");
  store.Step({"d"}, {-5});
  EXPECT_EQ(best_and_weight(), "d 54");
  store.Remove({"d", "b", "d"});
  EXPECT_EQ(best_and_weight(), "c 31");
  store.Run(calls::ScaleCounts{0.1});
  EXPECT_EQ(best_and_weight(), "c 4");
  store.Restore(start);
  EXPECT_EQ(best_and_weight(), "a 63");
}

TEST(BudgetTest, AFullTableRefusesToGrowOrTrainsWithoutNewKeys) {
  const auto budget = std::make_shared<Budget>();
  TestStore store(StoreOptions(), budget), larger;
  store.Add({"a"});
  larger.Add({"a", "b"});
  budget->SetLimit(store.Describe().bytes, "--max-memory is less");
  const std::string before = store.Save();
  for (const absl::Status& status :
       {store.Try(calls::Add{{"b"}}),
        store.Try(calls::Assign{{{"a", "b"}, {1, 1}}}),
        store.TryTag({"a"}, {"red"}),
        store.TryStep(GradientOf({"a", "b"}, {1, 1})),
        store.TryRestore(larger.Save())})
    EXPECT_TRUE(absl::IsResourceExhausted(status)) << status;
  EXPECT_TRUE(store.Save() == before);
  budget->SetLimit(store.Describe().bytes, "--max-memory is less");
  budget->TrainWhenFull();
  store.Step({"a", "b"}, {1, 1});
  EXPECT_EQ(store.Lookup(store.Stored()), Floats{-1});
  EXPECT_EQ(store.Describe().turned_away, 1);
}

TEST(BudgetTest, ARefusedStepGivesBackWhatItClaimedForTheSketch) {
  const auto budget = std::make_shared<Budget>();
  TestStore store(Bounded(2, {}, StoreOptions(1, {Rule::kSgd, 1e30})), budget),
      other(StoreOptions(), budget);
  store.Add({"k0"});
  budget->SetLimit(200'000, "--max-memory is 200000");
  EXPECT_TRUE(absl::IsResourceExhausted(
      store.TryStep(GradientOf(Numbered(2000), Floats(2000)))));
  EXPECT_TRUE(
      IsRefused(store.TryStep(GradientOf(Numbered(1000), Floats(1000, 1e30))),
                "overflow"));
  other.Add(Numbered(2500));
}

TEST(ClockTest, ItIsTheStepUntilItIsSet) {
  TestStore store;
  store.Add({"added"});
  for (const Strings& keys : std::vector<Strings>{{"a", "b"}, {"b"}, {"c"}})
    store.Count(keys);
  EXPECT_EQ(store.Describe().clock, 3);
  EXPECT_EQ(store.LastSeen({"added", "a", "b", "c", "unknown", ""}),
            (Integers{0, 1, 2, 3, -1, -1}));
  store.Run(calls::SetClock{kMaxClock});
  store.Count({"a"});
  EXPECT_EQ(store.Describe().clock, kMaxClock);
  EXPECT_EQ(store.Describe().step, 4);
  EXPECT_EQ(store.LastSeen({"a", "b"}), Integers(2, kMaxClock));
}

TEST(ClockTest, OnlyCountingAddingAndAssigningDateARow) {
  const Strings keys = {"counted",   "added",    "assigned", "tagged",
                        "uncounted", "negative", "read",     "untagged"};
  TestStore store;
  store.Add(keys);
  for (int64_t clock : {0, 7}) store.Run(calls::SetClock{clock});
  store.Count({"counted"});
  store.Add({"added"});
  store.Assign({"assigned"}, {1});
  store.Tag({"tagged"}, {"new"});
  store.Step(GradientOf({"uncounted"}, {1}, false));
  store.Step(store.OfNegatives({"negative"}, {0, 1}, {1}));
  store.Lookup({"read"});
  store.Run(calls::Untag{{"untagged"}, {}});
  EXPECT_EQ(store.LastSeen(keys), (Integers{7, 7, 7, 0, 0, 0, 0, 0}));
}

TEST(ClockTest, OnlyTheFirstMayBeBelowTheStep) {
  TestStore store;
  for (const char* key : {"a", "b", "c"}) store.Count({key});
  store.Run(calls::SetClock{2});
  EXPECT_EQ(store.LastSeen({"a", "b", "c"}), Integers(3, 2));
  EXPECT_TRUE(IsRefused(store.Try(calls::SetClock{1}), "is at 2"));
  EXPECT_EQ(store.Describe().clock, 2);
}

TEST(ClockTest, TimesAreSavedButStepsStartAnewWithTheOptimizer) {
  for (const bool optimizer_state : {true, false}) {
    for (const bool has_clock : {true, false}) {
      TestStore store, other;
      store.Count({"a"});
      for (int64_t clock : has_clock ? Integers{1, 50} : Integers())
        store.Run(calls::SetClock{clock});
      store.Count({"b"});
      other.Run(calls::SetClock{1000});
      other.Restore(store.Save(), optimizer_state);
      const Integers expected = has_clock         ? Integers{1, 50}
                                : optimizer_state ? Integers{1, 2}
                                                  : Integers{0, 0};
      EXPECT_EQ(other.LastSeen({"a", "b"}), expected);
      EXPECT_EQ(other.Describe().clock, expected[1]);
    }
  }
}

TEST(PruneTest, ItRemovesWhatFallsShortAndSaysHowMuch) {
  TestStore store;
  for (int64_t day = 0; day < 5; ++day) {
    store.Run(calls::SetClock{day});
    store.Assign(Numbered(10, 10 * day), Floats(10),
                 {0, 1, 2, 3, 4, 5, 6, 7, 8, 9});
  }
  store.Tag({"k49"}, {"kept"});
  Integers removed;
  for (const calls::Prune& prune : {calls::Prune{-1}, {2}, {2}, {0, 9}})
    removed.push_back(store.Run(prune).removed);
  EXPECT_EQ(removed, (Integers{0, 20, 0, 27}));
  EXPECT_EQ(store.LastSeen({"k29", "k39", "k49", "k0"}),
            (Integers{2, 3, 4, -1}));
  EXPECT_EQ(store.Tags("k49"), Strings{"kept"});
  EXPECT_TRUE(IsRefused(store.Try(calls::Prune{6}), "every row would go"));
  EXPECT_EQ(store.Run(calls::Prune{5}).removed, 3);
}

TEST(ScaleCountsTest, TheyAreRoundedDownAlsoForKeysWithoutARow) {
  TestStore store(Bounded(5, {}));
  const Strings keys = Numbered(4);
  store.Assign(keys, Floats(4), {1, 10, 100, 1'000'000'000'000});
  store.Count(Strings(4, "rare"));
  store.Run(calls::ScaleCounts{0.7});
  EXPECT_EQ(store.Counts(keys), (Integers{0, 7, 70, 700'000'000'000}));
  store.Count(Strings(2, "rare"));
  EXPECT_EQ(store.Counts({"rare"}), Integers{-1});
  store.Count({"rare"});
  EXPECT_EQ(store.Counts({"rare"}), Integers{5});
}

// A gradient of 1 for each key, whose forward pass is now.
Gradient ForwardNow(TestStore& store, const Strings& keys) {
  Gradient gradient = GradientOf(keys, Floats(keys.size(), 1));
  gradient.origin.last_removal = store.local.LastRemoval();
  return gradient;
}

TEST(RemovalTest, AnOlderGradientDoesNotUndoIt) {
  for (const int way : {0, 1, 2}) {
    TestStore store;
    if (way > 0) store.Add({"gone"});
    Gradient older = ForwardNow(store, {"gone", "new"});
    way < 2 ? store.Remove({"gone"}) : void(store.Run(calls::Prune{1}));
    store.Step(std::move(older));
    EXPECT_EQ(store.Stored(), Strings{"new"});
    store.Step(ForwardNow(store, {"gone"}));
    EXPECT_EQ(store.Lookup({"gone", "new"}), (Floats{-1, -1}));
  }
}

TEST(RemovalTest, AKeyThatCameBackGetsOnlyTheLaterGradient) {
  TestStore store;
  store.Add({"a"});
  Gradient step[3] = {ForwardNow(store, {"a"}),
                      store.OfNegatives({"a"}, {0, 1}, {4})};
  step[1].origin = step[0].origin;
  store.Remove({"a"});
  step[2] = ForwardNow(store, {"a"});
  store.Run(calls::Apply{absl::MakeSpan(step)});
  EXPECT_EQ(store.Lookup({"a"}), Floats{-1});
  EXPECT_EQ(store.Counts({"a"}), Integers{1});
}

TEST(RemovalTest, AGradientOlderThanItsLogTrainsRowsButMakesNone) {
  for (const size_t at_once : {1 << 19, 1 << 17}) {
    TestStore store;
    store.Add({"kept", "k7"});
    Gradient older = ForwardNow(store, {"kept", "k7", "new"});
    for (size_t first = 0; first < 1 << 19; first += at_once)
      store.Remove(Numbered(at_once, first));
    store.Step(std::move(older));
    EXPECT_EQ(store.Stored(), Strings{"kept"});
    EXPECT_EQ(store.Lookup({"kept"}), Floats{-1});
  }
}

TEST(RemovalTest, ASaveHoldsNoWaitingGradientOfARemovedKey) {
  TestStore store, resumed;
  const Gradient waiting = ForwardNow(store, {"a", "b"});
  store.Remove({"a"});
  const std::string save = store.Save(
      {}, {false, PackGradients({&waiting, 1}), {waiting.origin.last_removal}});
  const std::string packed = ReadHeader(*SourceOf(save)).client.waiting;
  resumed.Step(std::move(UnpackGradients(packed, store.options, {}).at(0)));
  EXPECT_EQ(resumed.Stored(), Strings{"b"});
}

TEST(RemovalTest, ItsLogPassesToAnotherStore) {
  TestStore store, restarted;
  Gradient older = ForwardNow(store, {"a", "b", "c"});
  for (const char* key : {"a", "b"}) {
    store.Remove({key});
    restarted.local.removals().Extend(
        store.local.removals().Since(restarted.local.LastRemoval()));
  }
  restarted.Step(std::move(older));
  EXPECT_EQ(restarted.Stored(), Strings{"c"});
}

TEST(TagsTest, TheyStayWithTheirKeysThroughRemovalsAndEvictions) {
  TestStore store(Bounded(1, 40));
  std::map<std::string, std::set<std::string>> model;
  Random random(0);
  for (int round = 0; round < 2000; ++round) {
    const std::string key = absl::StrCat(random.Bits() % 60),
                      tag = absl::StrCat("t", random.Bits() % 7);
    const int action = random.Bits() % 12;
    if (action < 4) {
      store.Add({key});
    } else if (action < 9) {
      store.Tag({key, key}, {tag, "", tag});
      model[key].insert(tag);
    } else if (action == 9) {
      store.Run(calls::Untag{{key}, KeyLists{{tag}, {0, 1}}});
      model[key].erase(tag);
    } else {
      action == 10 ? store.Remove({key})
                   : void(store.Run(calls::Untag{{key}, {}}));
      model[key].clear();
    }
    for (auto& [own, tags] : model) {
      if (store.Counts({own})[0] < 0) tags.clear();
      ASSERT_EQ(store.Tags(own), Strings(tags.begin(), tags.end()));
    }
  }
}

}  // namespace
}  // namespace carls::test
