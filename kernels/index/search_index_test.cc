#include "kernels/index/search_index.h"

#include <numeric>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

void ExpectEachRowOnceAndWithinReach(const Rows& rows, const Cells& cells) {
  std::vector<int> seen(rows.size());
  for (const auto& [level, band] : cells.bands()) {
    for (const auto& cell : band.cells) {
      EXPECT_EQ(band.cells[cell->number].get(), cell.get());
      for (RowId row : cells.RowsOf(*cell)) {
        ++seen.at(row);
        const double norm = simd::Norm(
            reinterpret_cast<const float*>(rows.storage().Stored(row)),
            rows.dim());
        ASSERT_EQ(&cells.CellOf(row), cell.get());
        ASSERT_TRUE(band.Holds(norm, 0, cells.frame()));
        ASSERT_LE(static_cast<float>(norm / band.unit),
                  band.reaches[cell->number]);
      }
    }
  }
  EXPECT_EQ(seen, std::vector<int>(rows.size(), 1));
}

TEST(SearchIndexTest, CellsFollowGrowthChangeAndRemoval) {
  TableOptions options;
  options.dim = 4;
  const auto shared = std::make_shared<Rows>(options);
  Rows& rows = *shared;
  absl::Mutex mutex;
  SearchIndex index;
  Random random(1);
  const auto write = [&](RowId row, float size) {
    float values[4];
    for (float& value : values) value = size * (random.Uniform() - 0.5);
    rows.storage().Write(RowStorage::kValues, row, values);
  };
  size_t most_cells = 0, cells_now = 0;
  for (int turn = 0, next_key = 0; turn < 60; ++turn) {
    for (int i = 0; turn < 30 && i < 1000; ++i) {
      RowId row = kNoRow;
      rows.AppendMissing({std::to_string(next_key++)}, "", &row);
      write(row, 1);
    }
    std::vector<RowId> changed(100);
    for (RowId& row : changed)
      write(row = random.Bits() % rows.size(), turn % 7);
    ChangeSet rewrite, removal;
    rewrite.rewritten = {changed};
    index.Observe(rows, rewrite);
    std::vector<RemovedRow> removed;
    for (RowId row = 0; row < rows.size(); row += turn < 30 ? 200 : 7)
      removed.push_back({row});
    rows.Remove(absl::MakeSpan(removed));
    removal.removed = removed;
    index.Observe(rows, removal);
    const Instant now(shared, mutex);
    index.Read(
        mutex, [&]() -> const Instant& { return now; }, {turn > 3, turn < 20},
        {},
        [&](const Cells& cells, const SearchIndex::Lag*) {
          ExpectEachRowOnceAndWithinReach(rows, cells);
          cells_now = 0;
          for (const auto& [level, band] : cells.bands())
            cells_now += band.cells.size();
        });
    most_cells = std::max(most_cells, cells_now);
  }
  EXPECT_GT(most_cells, 100u);
  EXPECT_LT(cells_now, 40u);
}

}  // namespace
}  // namespace carls
