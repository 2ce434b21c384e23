#include "kernels/simd/vectors.h"

#include <cfloat>

#include "tests/cpp/numbers.h"

namespace carls::test {
namespace {

using simd::ValueType;

// Random rows, as they are stored and as they then read.
struct TypedRows {
  TypedRows(ValueType type, size_t count, size_t dim)
      : values(Gaussian(count * dim, dim)), bytes(count * dim * SizeOf(type)) {
    simd::Round(type, values.data(), values.size());
    simd::Narrow(type, values.data(), values.size(), bytes.data());
    for (size_t r = 0; r < count; ++r) {
      wide.push_back(&values[r * dim]);
      narrow.push_back(&bytes[r * dim * SizeOf(type)]);
    }
    stored = {type, dim, narrow.data()};
  }

  Floats values;
  std::vector<char> bytes;
  std::vector<const float*> wide;
  std::vector<const void*> narrow;
  simd::StoredRows stored;
};

void ForEachLength(absl::FunctionRef<void(size_t)> body) {
  OnEachInstructionSet([&] {
    for (size_t length : kAwkwardLengths) {
      SCOPED_TRACE(length);
      body(length);
    }
  });
}

void ForEachTypeAndLength(absl::FunctionRef<void(ValueType, size_t)> body) {
  for (ValueType type :
       {ValueType::kFloat32, ValueType::kFloat16, ValueType::kBfloat16}) {
    SCOPED_TRACE(NameOf(type));
    ForEachLength([&](size_t length) { body(type, length); });
  }
}

TEST(VectorsTest, DotsAreRightAndTheSameWhereverAndHoweverARowIsStored) {
  ForEachTypeAndLength([](ValueType type, size_t dim) {
    constexpr size_t kRows = 11;
    const TypedRows rows(type, kRows, dim);
    Fenced x(Gaussian(dim, 0));
    Doubles expected, expected_squares;
    Floats alone(kRows), squares(kRows);
    for (size_t r = 0; r < kRows; ++r) {
      expected.push_back(Dot(x.data(), rows.wide[r], dim));
      expected_squares.push_back(Dot(rows.wide[r], rows.wide[r], dim));
      alone[r] = simd::Dot(x.data(), rows.wide[r], dim);
      squares[r] = simd::Dot(rows.wide[r], rows.wide[r], dim);
    }
    EXPECT_TRUE(AreClose(alone, expected));
    EXPECT_TRUE(AreClose(squares, expected_squares));
    for (bool with_squares : {false, true}) {
      Fenced own{Floats(kRows)}, own_squares{Floats(kRows)};
      simd::Dots(x.data(), rows.stored, kRows, kRows, own.data(),
                 with_squares ? own_squares.data() : nullptr);
      EXPECT_EQ(own.values(), alone);
      EXPECT_EQ(own_squares.values(), with_squares ? squares : Floats(kRows));
    }
  });
}

TEST(VectorsTest, WeightedSumsAreRight) {
  ForEachTypeAndLength([](ValueType type, size_t dim) {
    for (size_t count : {0, 1, 6}) {
      const TypedRows rows(type, count, dim);
      const Floats weights = Gaussian(count, 1), start = Gaussian(dim, 0);
      Doubles sum(dim);
      for (size_t i = 0; i < count * dim; ++i)
        sum[i % dim] += double{weights[i / dim]} * rows.values[i];
      Fenced written(start);
      simd::WeightedSum(rows.stored, weights.data(), count, written.data());
      EXPECT_TRUE(AreClose(written.values(), sum));
    }
  });
}

TEST(VectorsTest, BagsHaveTheSameSumsWhereverAStretchEnds) {
  ForEachTypeAndLength([](ValueType type, size_t dim) {
    constexpr size_t kRows = 9;
    const TypedRows rows(type, kRows, dim);
    const int64_t starts[] = {0, 1, 1, 7, kRows};
    for (const Floats& weights : {Gaussian(kRows, 1), Floats(kRows, 1)}) {
      Floats expected(4 * dim, 7);
      const std::vector<const void*> wide(rows.wide.begin(), rows.wide.end());
      for (size_t bag : {0, 2, 3})
        simd::WeightedSum({ValueType::kFloat32, dim, &wide[starts[bag]]},
                          &weights[starts[bag]], starts[bag + 1] - starts[bag],
                          &expected[bag * dim]);
      for (size_t cut : {1, 4, 6}) {
        Fenced sums(Floats(4 * dim, 7));
        const float* given = weights[0] == 1 ? nullptr : weights.data();
        simd::SumBags({rows.stored, given, 0, cut, starts}, sums.data());
        simd::SumBags({{type, dim, &rows.narrow[cut]},
                       given ? given + cut : nullptr,
                       cut,
                       kRows - cut,
                       starts + 2},
                      sums.data() + 2 * dim);
        EXPECT_EQ(sums.values(), expected);
      }
    }
  });
}

TEST(VectorsTest, ScalingIsRightInPlaceAndBetweenStrides) {
  ForEachLength([](size_t dim) {
    const Floats from = Gaussian(2 * dim + 1, 0), factors = {3, -0.5};
    Floats tripled(dim), both(2 * dim + 2, 7);
    Doubles sum(dim);
    for (size_t i = 0; i < dim; ++i) {
      both[i] = tripled[i] = 3 * from[i];
      both[dim + 2 + i] = -0.5f * from[dim + 1 + i];
      sum[i] = tripled[i] + 0.25 * from[dim + i];
    }
    Fenced row(Floats(&from[0], &from[dim])), rows(Floats(both.size(), 7));
    simd::Scale(row.data(), 3, dim, row.data());
    EXPECT_EQ(row.values(), tripled);
    simd::AddScaled(&from[dim], 0.25, dim, row.data());
    EXPECT_TRUE(AreClose(row.values(), sum, 1e-7));
    simd::ScaleRows(from.data(), dim + 1, factors.data(), 2, dim, rows.data(),
                    dim + 2);
    EXPECT_EQ(rows.values(), both);
  });
}

// Every finite value of a 16-bit type that has no sign, by its bits.
Floats AllValuesOf(ValueType type) {
  const int fraction_bits = type == ValueType::kFloat16 ? 10 : 7;
  const int bias = (1 << (14 - fraction_bits)) - 1, one = 1 << fraction_bits;
  Floats values;
  for (int bits = 0; bits < (2 * bias + 1) * one; ++bits) {
    const int exponent = bits / one, fraction = bits % one;
    values.push_back(std::ldexp(fraction + (exponent > 0) * one,
                                std::max(exponent, 1) - bias - fraction_bits));
  }
  return values;
}

TEST(VectorsTest, EveryShortValueWidensExactlyAndIsTheNearestToItsNeighbours) {
  for (ValueType type : {ValueType::kFloat16, ValueType::kBfloat16}) {
    SCOPED_TRACE(NameOf(type));
    const Floats all = AllValuesOf(type);
    EXPECT_EQ(all.back(), LargestOf(type));
    Floats given, rounded;
    std::vector<uint16_t> expected;
    const auto add = [&](float value, size_t bits) {
      for (int sign : {1, -1}) {
        given.push_back(sign * value);
        rounded.push_back(sign * all[bits]);
        expected.push_back(bits | (sign < 0) << 15);
      }
    };
    for (size_t bits = 1; bits < all.size(); ++bits) {
      const float middle = (double{all[bits - 1]} + all[bits]) / 2;
      add(all[bits], bits);
      add(std::nextafter(middle, 0.0f), bits - 1);
      add(middle, bits - bits % 2);
      add(std::nextafter(middle, INFINITY), bits);
    }
    OnEachInstructionSet([&] {
      std::vector<uint16_t> narrow(given.size());
      Floats wide(given.size());
      simd::Narrow(type, given.data(), given.size(), narrow.data());
      simd::Widen(type, expected.data(), expected.size(), wide.data());
      EXPECT_TRUE(AreClose(narrow, expected, 0));
      EXPECT_TRUE(AreClose(wide, rounded, 0));
    });
  }
}

TEST(VectorsTest, AConversionWritesNothingPastItsEnd) {
  ForEachTypeAndLength([](ValueType type, size_t count) {
    const TypedRows row(type, 1, count);
    std::vector<char> bytes(row.bytes.size() + 64, 'x'), expected = bytes;
    std::copy(row.bytes.begin(), row.bytes.end(), expected.begin());
    Fenced wide{Floats(count)};
    simd::Widen(type, row.bytes.data(), count, wide.data());
    simd::Narrow(type, wide.data(), count, bytes.data());
    EXPECT_EQ(wide.values(), row.values);
    EXPECT_EQ(bytes, expected);
  });
}

TEST(VectorsTest, TheLargestValueIsFoundInAnyPlace) {
  ForEachTypeAndLength([](ValueType type, size_t count) {
    for (size_t place : {size_t{0}, count / 2, count - 1}) {
      Floats values(count, -2), stored(count);
      values[place] = -1;
      EXPECT_EQ(simd::Max(values.data(), count), -1);
      values[place] = -3;
      simd::Narrow(type, values.data(), count, stored.data());
      EXPECT_EQ(simd::StoredMaxAbs(type, stored.data(), count), 3);
      for (float bad : {NAN, -NAN, -INFINITY}) {
        values[place] = bad;
        EXPECT_FALSE(std::isfinite(simd::MaxAbs(values.data(), count)));
      }
    }
    EXPECT_EQ(simd::Max(nullptr, 0), -INFINITY);
  });
}

TEST(VectorsTest, ANormIsRightForAnyFiniteRow) {
  ForEachLength([](size_t dim) {
    for (double size : {0.0, 1e-42, 1e-25, 1e-12, 1.0, 1e12, 1e25, 5e37}) {
      const Floats row = Gaussian(dim, 0, size);
      const double square = Dot(row.data(), row.data(), dim);
      EXPECT_TRUE(AreClose({simd::Norm(row.data(), dim)}, {std::sqrt(square)}));
      EXPECT_TRUE(AreClose({simd::InverseNorm(row.data(), dim, square)},
                           {1 / NormOr1(row.data(), dim)}));
    }
  });
}

TEST(VectorsTest, ACutoffPassesEnoughValuesAndButForTiesFewMore) {
  ForEachLength([](size_t count) {
    const Floats normal = Gaussian(count, 0);
    Floats tied = normal, wild = normal;
    for (float& value : tied) value = std::round(value);
    for (float& value : wild) value = std::sinh(60 * value);
    for (const Floats& values : {normal, tied, wild, Floats(count, -FLT_MAX)}) {
      Floats sorted = values;
      std::sort(sorted.rbegin(), sorted.rend());
      for (size_t wanted : {size_t{1}, (count + 2) / 3, count}) {
        const float cutoff = simd::RoughCutoff(values.data(), count, wanted);
        const size_t too_many = wanted + wanted / 8;
        EXPECT_LE(cutoff, sorted[wanted - 1]);
        EXPECT_TRUE(too_many >= count || cutoff > sorted[too_many] ||
                    cutoff == sorted[wanted - 1]);
      }
      EXPECT_EQ(simd::RoughCutoff(values.data(), count, count + 1), -INFINITY);
    }
  });
}

}  // namespace
}  // namespace carls::test
