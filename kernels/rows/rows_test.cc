#include "kernels/rows/rows.h"

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/base/random.h"
#include "kernels/rows/instant.h"
#include "kernels/rows/live_rows.h"

namespace carls {

namespace {

// Rows "0", "1" and so on, whose one value is their number.
class RowsTest : public testing::Test {
 protected:
  RowsTest() {
    for (float value = 0; value < 6; ++value) {
      RowId row = kNoRow;
      rows_.AppendMissing({absl::StrCat(value)}, "", &row);
      rows_.storage().Write(RowStorage::kValues, row, {value});
    }
  }

  std::string KeysOf(absl::Span<const RowId> order) const {
    std::string keys;
    for (RowId row : order) {
      float value;
      rows_.storage().Read(row, &value);
      EXPECT_EQ(rows_.key(row), absl::StrCat(value));
      EXPECT_EQ(rows_.Find({rows_.key(row)}, Threads())[0], row);
      keys += rows_.key(row);
    }
    return keys;
  }

  static TableOptions Options() {
    TableOptions options;
    options.dim = 1;
    return options;
  }

  Rows rows_{Options()};
};

TEST_F(RowsTest, ARemovalFollowsARowThatEarlierOnesHaveMoved) {
  RemovedRow removed[] = {{4}, {0}, {5}};
  rows_.Remove(removed);
  ASSERT_EQ(rows_.size(), 3);
  EXPECT_EQ(KeysOf({0, 1, 2}), "312");
  EXPECT_EQ(removed[2].fingerprint, Fingerprint("5"));
  EXPECT_EQ(removed[2].row, 0);
  EXPECT_EQ(removed[2].moved_from, 3);
}

TEST(IntegerKeysTest, TheyAreFoundAsTheirRowsComeMoveAndGo) {
  TableOptions options;
  options.dim = 1;
  options.key_type = KeyType::kInt64;
  Rows rows(options);
  std::vector<int64_t> all(3000);
  std::iota(all.begin(), all.end(), -100);
  all.insert(all.end(), {INT64_MIN, INT64_MAX, (int64_t{1} << 32) + 5});
  Random random(0);
  for (int turn = 0; turn < 60; ++turn) {
    std::vector<int64_t> added(turn < 40 ? 100 : 0);
    for (int64_t& key : added) key = all[random.Bits() % all.size()];
    std::vector<RowId> places(added.size(), kNoRow);
    rows.AppendMissing(Keys::Of(added), "", places.data());
    std::vector<RemovedRow> removed;
    for (RowId row = turn % 5; row < rows.size(); row += 23)
      removed.push_back({row});
    rows.Remove(absl::MakeSpan(removed));

    std::vector<RowId> expected(all.size(), kNoRow);
    for (RowId row = 0; row < rows.size(); ++row)
      expected[std::find(all.begin(), all.end(), Int64Value(rows.key(row))) -
               all.begin()] = row;
    // The second finds what the first has noted.
    for (int pass = 0; pass < 2; ++pass) {
      std::vector<RowId> found(all.size());
      EXPECT_EQ(rows.FindInto(Keys::Of(all), found.data()),
                all.size() - rows.size());
      ASSERT_EQ(found, expected);
    }
  }
}

TEST_F(RowsTest, AReferenceOutlivesAMoveButNotARemoval) {
  const std::vector<RowRef> refs = {rows_.ref(5), rows_.ref(1)};
  RemovedRow removed[] = {{1}};
  rows_.Remove(removed);
  EXPECT_THAT(rows_.Find(refs, Threads()).span(),
              testing::ElementsAre(1, kNoRow));
}

TEST_F(RowsTest, TheOrderOfUseFollowsTheChangeSets) {
  Recency recency(4);
  recency.Prepare(rows_);
  const RowId used[] = {2, kNoRow, 0, 4, 3};
  ChangeSet write, eviction;
  write.created = 6;
  write.used = used;
  recency.Observe(rows_, write);
  EXPECT_EQ(KeysOf(recency.Order(rows_.size())()), "152043");

  RemovedRow room[8];
  const auto oldest = recency.Surplus(rows_, room);
  rows_.Remove(oldest);
  eviction.removed = oldest;
  recency.Observe(rows_, eviction);
  EXPECT_EQ(KeysOf(recency.Order(rows_.size())()), "2043");
}

// Nothing that a table's LiveRows gives out can write.
template <class T>
constexpr bool kReadOnly = std::is_const_v<std::remove_reference_t<T>>;
static_assert(kReadOnly<decltype(*std::declval<LiveRows&>())>);
static_assert(kReadOnly<decltype(std::declval<LiveRows&>()->storage())>);
static_assert(kReadOnly<decltype(std::declval<LiveRows&>()->tags())>);
static_assert(kReadOnly<decltype(std::declval<LiveRows&>()->sketch())>);
static_assert(!std::is_convertible_v<LiveRows&, std::shared_ptr<Rows>>);

// A table with the row "old", which notes the rows that its observer is told
// of.
class EditTest : public testing::Test, RowObserver {
 protected:
  EditTest() {
    Edit edit(live_);
    edit.FindOrAdd({"old"}, {});
    edit.Commit([](Rows&) {});
  }

  void Observe(const Rows&, const ChangeSet& changes) override {
    told_.insert(told_.end(), changes.used.begin(), changes.used.end());
  }

  const TableOptions options_ = [] {
    TableOptions options;
    options.dim = 1;
    return options;
  }();
  Progress progress_ = {};
  const std::shared_ptr<Budget> budget_ = std::make_shared<Budget>();
  std::vector<RowId> told_;
  LiveRows live_{options_, progress_, budget_, {this}};
};

TEST_F(EditTest, ACommitSparesInstantsDatesRowsAndTellsObservers) {
  absl::Mutex mutex;
  const Instant before(live_, mutex);
  progress_.step = 9;
  const RowId used[] = {0};
  Edit edit(live_);
  edit.changes.used = used;
  edit.Commit([](Rows& rows) { rows.set_count(0, 7); });
  EXPECT_EQ(live_->count(0), 7);
  EXPECT_EQ(live_->last_seen(0), 9u);
  EXPECT_EQ(before.count(0), 0);
  EXPECT_EQ(before.last_seen(0), 0u);
  EXPECT_THAT(told_, testing::ElementsAre(0));
}

TEST_F(EditTest, OneThatFailsLeavesNoRowAndReportsNone) {
  const auto attempt = [&](absl::FunctionRef<void(Rows&)> write) {
    Edit edit(live_);
    const auto found = edit.FindOrAdd({"old", "new"}, {});
    edit.changes.used = found;
    edit.Commit(write);
  };
  EXPECT_THROW(attempt([](Rows&) { Fail(Code::kAborted); }), Failure);
  EXPECT_THROW(attempt([](Rows&) { throw std::bad_alloc(); }), std::bad_alloc);
  budget_->SetLimit(live_->bytes(), "there is a limit");
  EXPECT_TRUE(
      absl::IsResourceExhausted(StatusOf([&] { attempt([](Rows&) {}); })));
  EXPECT_EQ(live_->size(), 1);
  EXPECT_EQ(live_->FindFingerprint(Fingerprint("new")), kNoRow);
  EXPECT_TRUE(told_.empty());
}

}  // namespace

}  // namespace carls
