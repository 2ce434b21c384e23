#include "kernels/sampling/frequency_tree.h"

#include <numeric>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/model/options.h"

namespace carls {

namespace {

class FrequencyTreeTest : public testing::Test {
 protected:
  // Row r weighs r + 1.
  FrequencyTreeTest() {
    for (int64_t count = 0; count < 100; ++count) {
      RowId row = kNoRow;
      rows_.AppendMissing({Int64Key(count)}, "", &row);
      rows_.set_count(row, count);
    }
  }

  Rows rows_{TableOptions()};
  FrequencyTrees trees_;
};

TEST_F(FrequencyTreeTest, FollowsCountsAndRemovals) {
  EXPECT_EQ(trees_.Get(rows_, 1)->total(), 5050);
  const RowId recounted[] = {3, kNoRow};
  RemovedRow removed[] = {{9}};
  ChangeSet write, removal;
  rows_.set_count(3, 1003);
  write.recounted = recounted;
  trees_.Observe(rows_, write);
  rows_.Remove(removed);
  removal.removed = removed;
  trees_.Observe(rows_, removal);
  EXPECT_EQ(trees_.Get(rows_, 1)->total(), 5050 + 1000 - 10);
  EXPECT_EQ(trees_.Get(rows_, 1)->weight(9), 100);
}

TEST_F(FrequencyTreeTest, ARemainderDrawsTheOtherRowsByTheirWeights) {
  const auto tree = trees_.Get(rows_, 1);
  std::vector<RowId> barred(98), drawn(30'000);
  std::iota(barred.begin(), barred.end(), 2);
  FrequencyTree::Remainder remainder;
  tree->Exclude(barred, remainder);
  Random random(0);
  tree->Draw(random, absl::MakeSpan(drawn), &remainder);
  EXPECT_THAT(drawn, testing::Each(testing::Lt(2)));
  EXPECT_NEAR(std::count(drawn.begin(), drawn.end(), 0), 10'000, 400);
}

}  // namespace

}  // namespace carls
