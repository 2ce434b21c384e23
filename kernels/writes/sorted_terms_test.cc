#include "kernels/writes/update.h"

#include "gtest/gtest.h"
#include "kernels/base/random.h"
#include "tests/cpp/numbered_table.h"

namespace carls::test {
namespace {

TEST(SortedTermsTest, TheyGoByRowAndThenAsGivenOnAnyNumberOfThreads) {
  for (size_t row_count : {1, 1000, 100'000, 2'000'000'000}) {
    Random random(row_count);
    const float vectors[4] = {};
    std::vector<std::vector<Term>> terms;
    std::vector<PlacedTerms> parts;
    // A term's row, vectors and place, and whether it is counted.
    using Found = std::tuple<RowId, const float*, const Term*, bool>;
    std::vector<Found> expected;
    for (size_t size : {30'000, 0, 1024, 7}) {
      PlacedTerms part = {vectors + parts.size(), terms.emplace_back(size),
                          Buffer<RowId>(size), parts.size() < 3};
      for (size_t i = 0; i < size; ++i) {
        part.rows[i] = i % 9 == 0 ? kNoRow : random.Bits() % row_count;
        if (part.rows[i] != kNoRow)
          expected.push_back(
              {part.rows[i], part.vectors, &part.terms[i], part.counted});
      }
      parts.push_back(std::move(part));
    }
    std::sort(expected.begin(), expected.end());
    for (const Threads& threads : {Threads(), SeveralThreads(3)}) {
      const SortedTerms sorted(parts, row_count, threads);
      std::vector<Found> found;
      for (const SortedTerms::Entry entry : sorted.entries())
        found.push_back({entry.row, sorted.VectorsOf(entry),
                         &sorted.TermOf(entry),
                         entry.number < sorted.counted_end()});
      EXPECT_TRUE(found == expected) << row_count;
    }
  }
}

}  // namespace
}  // namespace carls::test
