#include "kernels/rows/key_index.h"

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/base/random.h"

namespace carls {

namespace {

TEST(KeyIndexTest, FindsWhatIsLeftAfterSplitsAndErasures) {
  constexpr RowId kRows = 500'000;
  const auto fingerprint = [](RowId row) { return Random(row).Bits(); };
  KeyIndex index;
  for (RowId row = 0; row < kRows; ++row) {
    if (row == 1000) index.Reserve(kRows / 2);
    index.Insert(fingerprint(row), row);
  }
  for (RowId row = 0; row < kRows; row += 3) index.Erase(fingerprint(row), row);
  for (RowId row = 0; row < kRows; ++row) {
    const RowId found =
        index.Find(fingerprint(row), [&](RowId other) { return other == row; });
    ASSERT_EQ(found, row % 3 == 0 ? kNoRow : row);
  }
}

}  // namespace

}  // namespace carls
