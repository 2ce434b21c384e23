#include "kernels/simd/activations.h"

#include <cfloat>

#include "tests/cpp/numbers.h"

namespace carls::test {
namespace {

// Scores of each size, of which every fifth is void.
void ForEachKindOfScores(absl::FunctionRef<void(const Floats&)> body) {
  for (size_t count : kAwkwardLengths) {
    for (double size : {0.01, 3.0, 40.0, 1e6}) {
      SCOPED_TRACE(::testing::Message() << count << " of about " << size);
      Floats scores = Gaussian(count, count, size);
      for (size_t i = 2; i < count; i += 5) scores[i] = -INFINITY;
      OnEachInstructionSet([&] { body(scores); });
    }
  }
}

TEST(ActivationsTest, ExponentialsAreRightToAFewUlpsDownToTheLeastFloats) {
  Floats logits(9000);
  for (size_t i = 0; i < logits.size(); ++i) logits[i] = i * -0.01;
  OnEachInstructionSet([&] {
    Floats values = logits;
    simd::Exponentiate(values.data(), Floats(9000).data(), values.size());
    double worst = 0;
    for (size_t i = 0; logits[i] >= -86; ++i) {
      const double error = values[i] / std::exp(double{logits[i]}) - 1;
      worst = std::max(worst, std::abs(error));
    }
    EXPECT_LT(worst, 4 * FLT_EPSILON);
    EXPECT_EQ(values.back(), 0);
  });
}

TEST(ActivationsTest, ExponentialsAreShiftedByTheLargestLogitAndSummed) {
  ForEachKindOfScores([](const Floats& given) {
    const size_t count = given.size();
    Fenced scores(given), biases(Gaussian(count, 0));
    Doubles expected(count);
    for (size_t i = 0; i < count; ++i)
      expected[i] = given[i] + biases.data()[i];
    const double most = *std::max_element(expected.begin(), expected.end());
    double total = 0;
    for (double& value : expected) total += value = std::exp(value - most);
    const auto [shift, sum] =
        simd::Exponentiate(scores.data(), biases.data(), count);
    EXPECT_EQ(shift, most);
    EXPECT_NEAR(sum, total, 1e-6 * total);
    EXPECT_TRUE(AreClose(scores.values(), expected, 1e-6));
  });
}

TEST(ActivationsTest, VoidLogitsAloneSumToNothing) {
  OnEachInstructionSet([] {
    Floats scores(19, -INFINITY);
    EXPECT_EQ(simd::Exponentiate(scores.data(), Floats(19).data(), 19).sum, 0);
    EXPECT_EQ(scores, Floats(19));
  });
}

TEST(ActivationsTest, SigmoidsAndTheirSumsAreRight) {
  ForEachKindOfScores([](const Floats& given) {
    const size_t count = given.size();
    Fenced scores(given), biases(Gaussian(count, 0)), weights{Floats(count)};
    Doubles expected(count);
    double softplus = 0, sigmoid = 0;
    for (size_t i = 0; i < count; ++i) {
      const double logit = given[i] + biases.data()[i];
      const double weight = weights.data()[i] = 1 + i % 3;
      sigmoid += expected[i] = weight / (1 + std::exp(-logit));
      softplus += weight * (std::max(logit, 0.0) +
                            std::log1p(std::exp(-std::abs(logit))));
    }
    const simd::SigmoidSums sums =
        simd::Sigmoids(scores.data(), biases.data(), weights.data(), count);
    EXPECT_TRUE(AreClose(scores.values(), expected, 1e-6, 1e-30));
    EXPECT_TRUE(AreClose({sums.softplus}, {softplus}, 2e-6, 1e-30));
    EXPECT_TRUE(AreClose({sums.sigmoid}, {sigmoid}, 2e-6, 1e-30));
  });
}

TEST(ActivationsTest, TilesOfColumnsComeTogetherAsOneSoftmax) {
  ForEachKindOfScores([](const Floats& first_row) {
    constexpr size_t kTileRows = 3;
    const size_t columns = first_row.size(), tile = kTileRows * columns;
    Floats given = Gaussian(2 * tile, 0, 3);
    std::copy(first_row.begin(), first_row.end(), given.begin());
    Fenced logits(given), shifts(Floats(columns, -FLT_MAX));
    Doubles sums(columns), expected(2 * tile);
    std::vector<Floats> tile_shifts;
    for (size_t first : {size_t{0}, tile}) {
      simd::ExponentiateColumns(logits.data() + first, kTileRows, columns,
                                shifts.data(), sums.data());
      tile_shifts.push_back(shifts.values());
    }
    Floats factors(columns);
    for (size_t c = 0; c < columns; ++c) {
      factors[c] = 1 / sums[c];
      Doubles column;
      for (size_t i = c; i < 2 * tile; i += columns) column.push_back(given[i]);
      for (size_t i = c; i < 2 * tile; i += columns)
        expected[i] = std::exp(given[i] - LogSumExp(column));
    }
    for (size_t t : {0, 1}) {
      simd::RescaleColumns(logits.data() + t * tile, kTileRows, columns,
                           tile_shifts[t].data(), shifts.data(),
                           factors.data());
    }
    EXPECT_TRUE(AreClose(logits.values(), expected, 1e-6));
  });
}

}  // namespace
}  // namespace carls::test
