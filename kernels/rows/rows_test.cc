#include "kernels/rows/rows.h"

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/rows/budget.h"
#include "kernels/rows/growth.h"
#include "kernels/rows/observer.h"
#include "kernels/rows/recency.h"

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
      rows_.storage().Read(RowStorage::kValues, row, &value);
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

TEST_F(RowsTest, AReferenceOutlivesAMoveButNotARemoval) {
  const std::vector<RowRef> refs = {rows_.ref(5), rows_.ref(1)};
  RemovedRow removed[] = {{1}};
  rows_.Remove(removed);
  EXPECT_THAT(rows_.Find(refs, Threads()).span(),
              testing::ElementsAre(1, kNoRow));
}

TEST_F(RowsTest, TheOrderOfUseFollowsTheChangeSets) {
  Recency recency(4);
  ASSERT_TRUE(recency.Prepare(rows_).ok());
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

TEST_F(RowsTest, GrowthThatAnObserverRefusesLeavesNoRow) {
  const auto budget = std::make_shared<Budget>();
  budget->SetLimit(rows_.bytes());
  Budget::Share share(budget);
  const Observers observers = {&share};
  const TableOptions options = Options();
  EXPECT_TRUE(absl::IsResourceExhausted(
      Growth(rows_, options, observers).FindOrAdd({"1", "new"}, {}).status()));
  EXPECT_EQ(rows_.size(), 6);
  EXPECT_EQ(rows_.FindFingerprint(Fingerprint("new")), kNoRow);
}

}  // namespace

}  // namespace carls
