#include "kernels/simd/optimizers.h"

#include "kernels/simd/vectors.h"
#include "tests/cpp/numbers.h"

namespace carls::test {
namespace {

using Rule = simd::Optimizer::Rule;

// One step on one row, by the definitions.
void Descend(const simd::Descent& descent, const Doubles& gradient, double* row,
             double* state) {
  const simd::Optimizer& options = descent.optimizer;
  const size_t dim = gradient.size();
  const double rate = options.learning_rate, epsilon = options.epsilon;
  const double beta_1 = options.beta_1, beta_2 = options.beta_2;
  for (double g : gradient) {
    if (options.rule == Rule::kRowwiseAdagrad) *state += g * g / dim;
  }
  for (size_t i = 0; i < dim; ++i) {
    const double g = gradient[i];
    double& x = row[i] *= 1 - rate * options.weight_decay;
    if (options.rule == Rule::kSgd) {
      x -= rate * g;
    } else if (options.rule == Rule::kAdagrad) {
      x -= rate * g / (std::sqrt(state[i] += g * g) + epsilon);
    } else if (options.rule == Rule::kRowwiseAdagrad) {
      x -= rate * g / (std::sqrt(*state) + epsilon);
    } else if (options.rule == Rule::kAdam) {
      double &m = state[i], &v = state[dim + i];
      m = beta_1 * m + (1 - beta_1) * g;
      v = beta_2 * v + (1 - beta_2) * g * g;
      x -= rate * std::sqrt(1 - std::pow(beta_2, descent.step)) /
           (1 - std::pow(beta_1, descent.step)) * m / (std::sqrt(v) + epsilon);
    } else {
      const auto [power, l1, l2, shrinkage, beta] = options.ftrl;
      double &linear = state[i], &squares = state[dim + i];
      const double before = std::pow(squares, -power);
      const double after = std::pow(squares += g * g, -power);
      linear += g + 2 * shrinkage * x - (after - before) / rate * x;
      x = (std::clamp<double>(linear, -l1, l1) - linear) /
          ((after + beta) / rate + 2 * l2);
    }
  }
}

// Row r has r % 4 terms, and every other one a radial part.
void ExpectRightStep(const simd::Descent& descent, simd::ValueType type,
                     size_t dim) {
  constexpr size_t kRows = 9;
  const size_t width = descent.optimizer.StateFloats(dim);
  Floats values = Gaussian(kRows * dim, 1), start = Gaussian(kRows * width, 2);
  for (float& value : start) value = 0.1 + std::abs(value);
  std::fill_n(&values[dim], dim, 0);
  simd::Round(type, values.data(), values.size());
  std::vector<char> stored(values.size() * SizeOf(type));
  simd::Narrow(type, values.data(), values.size(), stored.data());
  Fenced state(start), pool(Gaussian(3 * dim, 3));
  const float* vectors[] = {pool.data() + 2 * dim, pool.data(),
                            pool.data() + dim};
  const float coefficients[] = {0.5, -2, 1.25};

  Doubles expected(values.begin(), values.end());
  Doubles expected_state(start.begin(), start.end());
  std::vector<simd::RowUpdate> rows;
  double squares = 0, largest = 0;
  for (uint32_t r = 0; r < kRows; ++r) {
    rows.push_back({&stored[r * dim * SizeOf(type)], state.data() + r * width,
                    vectors, coefficients, r % 4, r, r % 2 * 0.75f});
    const float* row = &values[r * dim];
    const double outward = rows[r].radial / NormOr1(row, dim);
    Doubles gradient(dim);
    for (size_t i = 0; i < dim; ++i) {
      double sum = outward * row[i];
      for (size_t t = 0; t < r % 4; ++t) sum += coefficients[t] * vectors[t][i];
      squares += std::pow(gradient[i] = descent.scale * sum, 2);
    }
    Descend(descent, gradient, &expected[r * dim],
            expected_state.data() + r * width);
  }
  for (double value : expected) largest = std::max(largest, std::abs(value));

  const double found_squares =
      simd::SumSquaredGradients(type, rows.data(), kRows, dim, descent.scale);
  EXPECT_TRUE(AreClose({found_squares}, {squares}));
  EXPECT_TRUE(AreClose(
      {simd::UpdateRows(descent, type, rows.data(), kRows, dim)}, {largest}));
  simd::Widen(type, stored.data(), values.size(), values.data());
  const double spacings[] = {1e-5, 0x1p-10, 0x1p-7};
  EXPECT_TRUE(AreClose(values, expected, spacings[static_cast<int>(type)]));
  EXPECT_TRUE(AreClose(state.values(), expected_state));
}

TEST(OptimizersTest, EachRuleTakesItsStepOnRowsOfAnyTypeAndLength) {
  const simd::Optimizer optimizers[] = {
      {Rule::kSgd, 0.5, 0, 0, 0, 0, 0.25},
      {Rule::kAdagrad, 0.3, 0, 0.01},
      {Rule::kRowwiseAdagrad, 0.3, 0, 0.01},
      {Rule::kAdam, 0.3, 0, 0.01, 0.8, 0.9, 0.1},
      {Rule::kFtrl, 0.3, 0, 0, 0, 0, 0, {}, {-0.5, 0.4, 0.2, 0.1, 0.3}},
      {Rule::kFtrl, 0.3, 0, 0, 0, 0, 0, {}, {-0.7, 0, 0, 0, 0}}};
  for (const simd::Optimizer& optimizer : optimizers) {
    for (int number : {0, 1, 2}) {
      const auto type = static_cast<simd::ValueType>(number);
      for (size_t dim : {1, 3, 8, 17, 64, 83, 1001}) {
        SCOPED_TRACE(::testing::Message()
                     << "optimizer " << &optimizer - optimizers << ", " << dim
                     << " of " << NameOf(type));
        OnEachInstructionSet(
            [&] { ExpectRightStep({optimizer, 3, 0.5}, type, dim); });
      }
    }
  }
}

TEST(OptimizersTest, NoGradientNoHistoryAndNoEpsilonMoveNothing) {
  OnEachInstructionSet([] {
    for (Rule rule : {Rule::kAdagrad, Rule::kRowwiseAdagrad, Rule::kAdam}) {
      Floats row(5, 2), state(10);
      const simd::RowUpdate update = {row.data(), state.data()};
      const simd::Optimizer optimizer = {rule, 1};
      simd::UpdateRows({optimizer, 1, 1}, {}, &update, 1, 5);
      EXPECT_EQ(row, Floats(5, 2));
    }
  });
}

TEST(OptimizersTest, AValueThatIsNotANumberIsReported) {
  OnEachInstructionSet([] {
    for (size_t place = 0; place < 37; ++place) {
      Floats row(37, 1);
      row[place] = NAN;
      const simd::RowUpdate update = {row.data()};
      const simd::Optimizer sgd = {Rule::kSgd, 1};
      EXPECT_TRUE(
          std::isnan(simd::UpdateRows({sgd, 1, 1}, {}, &update, 1, 37)));
    }
  });
}

TEST(OptimizersTest, ShortValuesRoundWithoutBiasAndAlikeOnEveryInstructionSet) {
  constexpr size_t kDim = 101, kRows = 200;
  struct Case {
    simd::ValueType type;
    float start, spacing;
  };
  for (const Case& own : {Case{simd::ValueType::kFloat16, 1, 0x1p-10},
                          Case{simd::ValueType::kFloat16, -0x1p-20, -0x1p-24},
                          Case{simd::ValueType::kBfloat16, -1, -0x1p-7}}) {
    Floats first;
    OnEachInstructionSet([&] {
      Floats values(kRows * kDim, own.start), gradient(kDim, -own.spacing);
      std::vector<uint16_t> stored(values.size());
      simd::Narrow(own.type, values.data(), values.size(), stored.data());
      const float *vector = gradient.data(), quarter = 0.25;
      std::vector<simd::RowUpdate> rows;
      for (uint32_t r = 0; r < kRows; ++r)
        rows.push_back({&stored[r * kDim], nullptr, &vector, &quarter, 1, r});
      const simd::Optimizer sgd = {Rule::kSgd, 1};
      simd::UpdateRows({sgd, 1, 1, 77}, own.type, rows.data(), kRows, kDim);
      simd::Widen(own.type, stored.data(), values.size(), values.data());
      const auto count = [&](float value) -> double {
        return std::count(values.begin(), values.end(), value);
      };
      const Doubles counts = {count(own.start), count(own.start + own.spacing)};
      EXPECT_EQ(counts[0] + counts[1], values.size());
      EXPECT_TRUE(AreDrawnFrom(counts, {0.75, 0.25}));
      if (first.empty()) first = values;
      EXPECT_EQ(values, first);
    });
  }
}

}  // namespace
}  // namespace carls::test
