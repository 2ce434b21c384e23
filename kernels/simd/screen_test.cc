#include "kernels/simd/screen.h"

#include <numeric>

#include "kernels/base/memory.h"
#include "tests/cpp/numbers.h"

namespace carls::test {
namespace {

using simd::kBlockRows;

// A tile of coded rows, whose ids are their numbers.
struct CodedRows {
  CodedRows(const Floats& rows, size_t dim)
      : bytes(simd::kMostTileBlocks * simd::BlockBytes(dim)) {
    // What a place held before must not matter.
    std::fill(bytes.begin(), bytes.end(), 0x3f);
    tile.rows = rows.size() / dim;
    for (size_t r = 0; r < tile.rows; ++r) {
      uint8_t* start = &bytes[r / kBlockRows * simd::BlockBytes(dim)];
      const simd::Block block = {start, start + simd::CoarseBytes(dim)};
      simd::EncodeRow(&rows[r * dim], dim, 1 / NormOr1(&rows[r * dim], dim),
                      r % kBlockRows, block);
      block.header().ids[r % kBlockRows] = r;
      tile.blocks[r / kBlockRows] = block;
    }
  }

  Buffer<uint8_t> bytes;
  simd::Tile tile;
};

struct Passed {
  std::vector<int32_t> rows = std::vector<int32_t>(simd::kMostTileRows);
  Floats bounds = Floats(simd::kMostTileRows);
};

std::vector<Passed> Screened(simd::Screen screen, const simd::Tile& tile,
                             const Floats& queries, float threshold) {
  const size_t count = queries.size() / screen.dim;
  std::vector<Passed> passed(count);
  std::vector<simd::CodedQuery> coded(count);
  std::vector<simd::Candidates> lists(count);
  std::vector<simd::Target> targets;
  for (size_t q = 0; q < count; ++q) {
    coded[q] = simd::EncodeQuery(&queries[q * screen.dim], screen.dim);
    lists[q] = {passed[q].rows.data(), passed[q].bounds.data(), 0};
    targets.push_back({&coded[q], &lists[q], threshold});
  }
  const Buffer<uint8_t> scratch(simd::ScratchBytes(screen.dim));
  screen.targets = targets.data();
  screen.target_count = count;
  screen.scratch = scratch.data();
  simd::ScreenTile(screen, tile, tile);
  for (size_t q = 0; q < count; ++q) passed[q].rows.resize(lists[q].count);
  return passed;
}

// In turn: Gaussian; all equal and all opposite, which make the largest sums of
// codes; one value alone; and zeros. The norms are from 0.5 to 1.
Floats VectorsOfEveryKind(size_t count, size_t dim, uint64_t seed) {
  Floats values = Gaussian(count * dim, seed);
  for (size_t r = 0; r < count; ++r) {
    float* row = &values[r * dim];
    if (r % 7 >= 3) std::fill_n(row, dim, r % 7 == 3 ? 1 : r % 7 == 4 ? -1 : 0);
    if (r % 7 == 5) row[r % dim] = -1;
    const double factor = (0.6 + 0.1 * (r % 4)) / NormOr1(row, dim);
    for (size_t i = 0; i < dim; ++i) row[i] *= factor;
  }
  return values;
}

void ExpectSoundScreen(const simd::Screen& screen, size_t count) {
  constexpr size_t kQueries = 15;
  constexpr float kThreshold = 0.1;
  const size_t dim = screen.dim;
  const Floats rows = VectorsOfEveryKind(count, dim, 1);
  const Floats queries = VectorsOfEveryKind(kQueries, dim, 2);
  Doubles scores;
  for (size_t i = 0; i < kQueries * count; ++i) {
    const float* row = &rows[i % count * dim];
    scores.push_back(Dot(&queries[i / count * dim], row, dim) /
                     (screen.cosine ? NormOr1(row, dim) : 1 / screen.unit));
  }
  std::vector<int32_t> every(count);
  std::iota(every.begin(), every.end(), 0);
  OnEachInstructionSet([&] {
    const CodedRows coded(rows, dim);
    const auto all = Screened(screen, coded.tile, queries, -INFINITY);
    const auto some = Screened(screen, coded.tile, queries, kThreshold);
    double least_slack = HUGE_VAL, most_slack = 0;
    for (size_t q = 0; q < kQueries; ++q) {
      ASSERT_EQ(all[q].rows, every);
      std::vector<int32_t> reaching;
      for (size_t r = 0; r < count; ++r) {
        const double slack = all[q].bounds[r] - scores[q * count + r];
        least_slack = std::min(least_slack, slack / screen.unit);
        most_slack = std::max(most_slack, slack / screen.unit);
        if (all[q].bounds[r] >= kThreshold) reaching.push_back(r);
      }
      EXPECT_EQ(some[q].rows, reaching);
    }
    EXPECT_GE(least_slack, 0);
    EXPECT_LT(most_slack, screen.coarse ? 0.5 : 0.1);
  });
}

TEST(ScreenTest, ABoundIsJustAboveItsScoreAndDecidesWhetherTheRowPasses) {
  for (size_t dim : {1, 4, 5, 12, 63, 64, 65, 130, 1001}) {
    for (size_t count : {size_t{1}, size_t{37}, simd::TileRows(dim)}) {
      for (int way = 0; way < 4; ++way) {
        simd::Screen screen = {dim, way % 2 == 1, nullptr, 0, nullptr};
        screen.coarse = way >= 2;
        screen.unit = screen.cosine ? 1 : 4;
        SCOPED_TRACE(::testing::Message()
                     << count << " rows of " << dim << ", way " << way);
        ExpectSoundScreen(screen, count);
      }
    }
  }
}

TEST(ScreenTest, ACopyOfACodedRowDecodesToItsDirection) {
  OnEachInstructionSet([] {
    for (size_t dim : kAwkwardLengths) {
      const Floats rows = Gaussian(20 * dim, 0);
      const CodedRows coded(rows, dim);
      const simd::Block* blocks = coded.tile.blocks;
      simd::CopyRow(blocks[1], 2, dim, blocks[0], 5);
      EXPECT_EQ(coded.tile.id(5), 18);
      for (size_t place : {4, 5, 6}) {
        Fenced decoded{Floats(4 * simd::CodeGroups(dim))};
        simd::DecodeRow(blocks[0], place, dim, decoded.data());
        const float* row = &rows[coded.tile.id(place) * dim];
        EXPECT_GT(Dot(row, decoded.data(), dim) / NormOr1(row, dim) /
                      NormOr1(decoded.data(), dim),
                  0.9995);
      }
    }
  });
}

TEST(ScreenTest, CandidatesAreListedAndKeptByTheirBoundsInOrder) {
  OnEachInstructionSet([] {
    for (size_t count : kAwkwardLengths) {
      Floats given = Gaussian(count, 0, 2), kept_bounds;
      std::vector<int32_t> rows(count), listed(count), high, kept;
      for (size_t i = 0; i < count; ++i) {
        rows[i] = i;
        given[i] = i % 11 == 10 ? NAN : std::round(given[i]);
        if (given[i] >= 1) high.push_back(i);
        if (!(given[i] >= -1 && given[i] < 2)) continue;
        kept.push_back(i);
        kept_bounds.push_back(given[i]);
      }
      simd::Candidates candidates = {rows.data(), given.data(), count};
      listed.resize(simd::ListFrom(candidates, 1, listed.data()));
      EXPECT_EQ(listed, high);
      simd::KeepBetween(candidates, -1, 2);
      rows.resize(candidates.count);
      given.resize(candidates.count);
      EXPECT_EQ(rows, kept);
      EXPECT_EQ(given, kept_bounds);
    }
  });
}

}  // namespace
}  // namespace carls::test
