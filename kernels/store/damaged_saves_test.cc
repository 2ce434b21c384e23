// Saves that are damaged, cut, forged or of another table.

#include "kernels/format/saved_tables.h"
#include "tests/cpp/test_store.h"

namespace carls::test {
namespace {

Strings SplitRecords(const std::string& save) {
  const auto source = SourceOf(save);
  Strings records;
  for (uint64_t offset = 0; offset < save.size();)
    records.push_back(ReadNext(*source, offset));
  return records;
}

// With good checksums.
std::string JoinRecords(const Strings& records) {
  return Written([&](ByteSink sink) {
    RecordWriter writer(sink, {});
    for (const std::string& record : records) {
      writer.Write({record});
      writer.Chain();
    }
  });
}

template <class T>
std::string Raw(T number) {
  return std::string(BytesOf(&number));
}

::testing::AssertionResult IsDamage(const absl::Status& status) {
  return Fails(status, absl::StatusCode::kDataLoss, "the save");
}

// A table whose saves have every section.
class DamagedSaveTest : public ::testing::Test {
 protected:
  DamagedSaveTest() {
    source_.Assign({"k0", "k1"}, {1, 2, 3, 4});
    source_.Tag({"k1"}, {"red"});
    source_.Count({"rare"});
    store_.Assign({"own"}, {9, 9});
  }

  std::string SaveWithAWaitingStep() {
    const Gradient waiting[] = {GradientOf({"k0", "rare"}, {1, 2, 3, 4}),
                                source_.OfNegatives({"k1"}, {0, 1}, {5, 6})};
    return source_.Save({}, {false, PackGradients(waiting)});
  }

  const TableOptions options_ =
      Bounded(3, 500, StoreOptions(2, OptimizerOf(Rule::kAdagrad, 1)));
  TestStore source_{options_}, store_{options_};
};

TEST_F(DamagedSaveTest, EveryCutAndEveryChangedBitIsDataLossAndChangesNothing) {
  const std::string whole = SaveWithAWaitingStep(), other = store_.Save();
  const std::string sharded =
      Written([&](ByteSink sink) {
        WriteIndex({{{whole.size(), ""}, {other.size(), ""}}}, sink);
      }) +
      whole + other;
  for (const bool state : {true, false}) {
    for (std::string save : {whole, sharded}) {
      ExpectOk(TestStore(options_).TryRestore(save, state));
      for (size_t at = 0; at < save.size(); ++at) {
        ASSERT_TRUE(IsDamage(store_.TryRestore(save.substr(0, at), state)))
            << at;
        for (int bit = 0; bit < 8; ++bit) {
          save[at] ^= 1 << bit;
          ASSERT_TRUE(IsDamage(store_.TryRestore(save, state))) << at;
          ASSERT_TRUE(
              IsDamage(STATUS_OF(InspectTable(*SourceOf(save), true, {}))))
              << at;
          save[at] ^= 1 << bit;
        }
      }
      EXPECT_TRUE(IsDamage(store_.TryRestore(save + '\0', state)));
      EXPECT_TRUE(IsDamage(store_.TryRestore(save + save, state)));
    }
  }
  EXPECT_TRUE(store_.Save() == other);
}

TEST_F(DamagedSaveTest, TheStartOfOneAndTheEndOfAnotherAreNoSave) {
  const std::string first = source_.Save();
  source_.Step({"k0", "rare"}, {1, 1, 1, 1});
  const std::string second = source_.Save();
  ASSERT_EQ(first.size(), second.size());
  for (size_t at = 0; at < first.size(); ++at) {
    const std::string mixed = first.substr(0, at) + second.substr(at);
    if (mixed == first || mixed == second) continue;
    ASSERT_TRUE(IsDamage(store_.TryRestore(mixed))) << at;
  }
}

TEST_F(DamagedSaveTest, ImpossibleContentsUnderGoodChecksumsAreDataLoss) {
  const std::tuple<int, int, std::string> patches[] = {
      {1, 0, Raw<int64_t>(1 << 30)},  // The rows.
      {1, 0, Raw<int64_t>(1)},
      {1, 0, Raw<int64_t>(-1)},
      {1, 8, Raw<int64_t>(-1)},  // The step.
      {1, 40, Raw(0)},           // dim.
      {1, 44, Raw(2)},           // The key type.
      {1, 48, Raw(77)},          // The optimizer.
      {1, 52, Raw(-1.0f)},       // The learning rate.
      {1, 56, Raw(INT64_MIN)},   // The name's length.
      {2, 0, Raw<int64_t>(-1)},  // The admissions.
      {2, 16, Raw<int64_t>(2)},  // auto_apply.
      {2, 24, Raw(INT64_MIN)},   // The sections' sizes.
      {2, 32, Raw<int64_t>(4)},
      {2, 40, Raw<int64_t>(2 * 68)},
      {2, 48, Raw<int64_t>(1)},
      {2, 56, Raw(kMaxClock + 1)},
      {2, 80, Raw<int64_t>(-2)},    // The rows after changes.
      {2, 88, Raw<int64_t>(3)},     // The value type.
      {2, 96, Raw<int64_t>(1025)},  // sketch_bytes.
      {3, 0, Raw<int64_t>(-1)},     // A count.
      {3, 24, Raw(-1)},             // A key's length.
      {3, 32, "k1k1"},
      {4, 0, Raw(NAN)},      // A value.
      {5, 0, Raw(-1.0f)},    // A sum of squares.
      {6, 0, Raw(2)},        // A row in the order of use.
      {7, 0, Raw(1 << 19)},  // A line of the sketch.
      {8, 0, Raw(0)},        // A tag's length.
      {8, 11, Raw(2)}};      // A tag's row.
  const std::string save = source_.Save();
  ASSERT_TRUE(JoinRecords(SplitRecords(save)) == save);
  for (const auto& [record, at, patch] : patches) {
    Strings records = SplitRecords(save);
    records[record].replace(at, patch.size(), patch);
    EXPECT_TRUE(IsDamage(store_.TryRestore(JoinRecords(records))))
        << record << " " << at;
  }
}

TEST_F(DamagedSaveTest, AnyForgedByteIsRefusedOrGivesATableThatWorks) {
  source_.Add(Numbered(60, 2));
  const std::string whole = source_.Save({1});
  source_.Remove({"k0"});
  source_.Count({"k1", "new"});
  const std::string changes = source_.Save({2, 1});
  ASSERT_TRUE(ReadHeader(*SourceOf(changes)).base);
  int refused = 0;
  for (const bool of_changes : {false, true}) {
    Strings records = SplitRecords(of_changes ? changes : whole);
    for (std::string& record : records) {
      for (size_t i = 0; i < 2 * record.size(); ++i) {
        record[i / 2] ^= i % 2 ? 0x80 : 1;
        const std::string forged = JoinRecords(records);
        record[i / 2] ^= i % 2 ? 0x80 : 1;
        TestStore store(options_);
        refused += !store
                        .TryRestoreSeries(of_changes ? Strings{whole, forged}
                                                     : Strings{forged})
                        .ok();
        store.Count({"k1", "k1", "k1"});
        for (float value : store.Lookup(store.Stored()))
          ASSERT_TRUE(std::isfinite(value));
        store_.Restore(store.Save());
      }
    }
  }
  EXPECT_GT(refused, 500);
}

TEST_F(DamagedSaveTest, NoForgedByteOfFormat2OrOfAWaitingStepBreaksATable) {
  // It has a shorter extension, no times and no tags.
  Strings records = SplitRecords(SaveWithAWaitingStep());
  records[0].replace(12, 4, Raw(2));
  records[2].resize(48);
  records[4].erase(16, 8);
  records.pop_back();
  const auto resume = [&] {
    const std::string save = JoinRecords(records);
    Raise(store_.TryRestore(save));
    auto waiting = UnpackGradients(ReadHeader(*SourceOf(save)).client.waiting,
                                   options_, {});
    Raise(store_.Try(calls::Apply{absl::MakeSpan(waiting)}));
  };
  ASSERT_EQ(StatusOf(resume), absl::OkStatus());
  int refused = 0;
  for (std::string& record : records) {
    for (char& byte : record) {
      byte ^= 0x80;
      refused += !Succeeds(resume);
      byte ^= 0x80;
      for (float value : store_.Lookup(store_.Stored()))
        ASSERT_TRUE(std::isfinite(value));
    }
  }
  EXPECT_GT(refused, 150);
}

TEST_F(DamagedSaveTest, ATableThatCountsPastTheLimitStillLoads) {
  Strings records = SplitRecords(source_.Save());
  // The step, the admissions and a row's count.
  for (const auto& [record, at] : {std::pair(1, 8), {2, 0}, {3, 0}})
    records[record].replace(at, 8, Raw(kLargestCount));
  store_.Restore(JoinRecords(records));
  store_.Count({"k0", "new", "new", "new"});
  source_.Restore(store_.Save());
  EXPECT_EQ(source_.Counts({"k0", "new"}), (Integers{kLargestCount, 3}));
}

TEST_F(DamagedSaveTest, ANewerFormatSaysSo) {
  const std::string save =
      JoinRecords({"CARLS table\n" + Raw(kFormatVersion + 1), "anything"});
  EXPECT_TRUE(Fails(store_.TryRestore(save), absl::StatusCode::kUnimplemented,
                    "newer"));
}

TEST_F(DamagedSaveTest, OneThatDoesNotFitSaysWhy) {
  std::vector<TableOptions> others(4, options_);
  others[0].dim = 3;
  others[1].key_type = KeyType::kInt64;
  others[2].optimizer.rule = Rule::kSgd;
  others[3].padding_key = "k1";
  const char* reasons[] = {"has dim 2, but", "has string keys, but",
                           "\"accumulator\"",
                           "\"k1\", which is the padding key"};
  for (size_t i = 0; i < others.size(); ++i) {
    TestStore store(others[i]);
    store.Add({"8 bytes!"});
    const std::string before = store.Save();
    EXPECT_TRUE(IsRefused(store.TryRestore(source_.Save()), reasons[i]));
    EXPECT_TRUE(store.Save() == before);
  }
}

}  // namespace
}  // namespace carls::test
