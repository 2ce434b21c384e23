#include "kernels/shards/scores.h"

#include "tests/cpp/numbered_table.h"

namespace carls::test {
namespace {

TEST(MergeBestTest, TheShardsAnswersMergeIntoOneTablesWithTiesAndPadding) {
  constexpr size_t kShards = 4, kQueries = 9;
  Floats rows = Gaussian(60 * 2, 0), queries = Gaussian(kQueries * 2, 1);
  for (float& value : rows) value = std::round(value);
  for (float& value : queries) value = std::round(value);
  queries[0] = queries[1] = 0;
  Ids counts = Range(0, 60);
  for (int64_t& count : counts) count %= 7;
  NumberedTable whole(2, rows, counts), parts(2, rows, counts, kShards);
  for (size_t k : {1, 17, 70}) {
    for (int way = 0; way < 4; ++way) {
      const Asked asked = {k, way % 2 == 1, 1, {}, way >= 2};
      Ids ids, places(kQueries * k);
      Doubles ranks(kShards * places.size());
      for (size_t shard = 0; shard < kShards; ++shard) {
        const Found own = parts.Search(queries, asked, shard,
                                       {&ranks[ids.size()], places.size()});
        ids.insert(ids.end(), own.ids.begin(), own.ids.end());
      }
      MergeBest(parts.options(), KeysOf(ids), ranks, k, absl::MakeSpan(places),
                {});
      for (int64_t& place : places) place = ids.at(place);
      EXPECT_EQ(places, whole.Search(queries, asked).ids) << k << " " << way;
    }
  }
}

}  // namespace
}  // namespace carls::test
