#include "kernels/simd/matrix.h"

#include "tests/cpp/numbers.h"

namespace carls::test {
namespace {

Floats Transposed(const Floats& matrix, size_t rows, size_t columns) {
  Floats result(matrix.size());
  for (size_t i = 0; i < matrix.size(); ++i)
    result[i % columns * rows + i / columns] = matrix[i];
  return result;
}

void ExpectRightProduct(size_t rows, size_t depth, size_t columns) {
  SCOPED_TRACE(::testing::Message() << rows << " " << depth << " " << columns);
  const Floats left = Gaussian(rows * depth, 1);
  const Floats by_columns = Gaussian(columns * depth, 2);
  // The result has a spare column, which must stay as it is.
  const size_t step = columns + 1;
  const Floats start = Gaussian(rows * step, 3);
  Doubles product(start.begin(), start.end()), sum = product;
  for (size_t r = 0; r < rows; ++r) {
    for (size_t c = 0; c < columns; ++c) {
      sum[r * step + c] += product[r * step + c] =
          Dot(left.data() + r * depth, by_columns.data() + c * depth, depth);
    }
  }

  OnEachInstructionSet([&] {
    const Floats room(simd::Panels{nullptr, depth, columns}.floats(), 7);
    Fenced packed(room), packed_by_rows(room);
    const simd::Panels right = {packed.data(), depth, columns};
    const size_t first_panel = std::min(columns, simd::PanelWidth());
    simd::PackColumns(by_columns.data(), 0, first_panel, right);
    simd::PackColumns(by_columns.data(), first_panel, columns, right);
    Fenced by_rows(Transposed(by_columns, columns, depth));
    for (size_t k = 0; k < depth; k += 5) {
      simd::PackRows(by_rows.data(), k, std::min(k + 5, depth),
                     {packed_by_rows.data(), depth, columns});
    }
    EXPECT_EQ(packed.values(), packed_by_rows.values());

    Fenced whole(start), by_row(start), added(start);
    Fenced flipped(Transposed(left, rows, depth));
    simd::Multiply({left.data(), rows, depth, 1}, right, {whole.data(), step});
    for (size_t r = 0; r < rows; ++r) {
      simd::Multiply({left.data() + r * depth, 1, depth, 1}, right,
                     {by_row.data() + r * step, step});
    }
    simd::Multiply({flipped.data(), rows, 1, rows}, right,
                   {added.data(), step, true});
    EXPECT_TRUE(AreClose(whole.values(), product));
    EXPECT_TRUE(AreClose(added.values(), sum));
    EXPECT_EQ(by_row.values(), whole.values());
  });
}

TEST(MatrixTest, AProductOfAnyShapeIsRightAndRoundsAlikeInAnyParts) {
  for (size_t rows : {1, 7, 31}) {
    for (size_t depth : {0, 1, 9, 129, 257}) {
      for (size_t columns : {1, 4, 7, 16, 17, 33, 48, 64, 83})
        ExpectRightProduct(rows, depth, columns);
    }
  }
}

}  // namespace
}  // namespace carls::test
