#include "kernels/simd/screen.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "kernels/simd/prefetch.h"
#include "kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/screen.cc"
#include "hwy/foreach_target.h"
#include "kernels/simd/codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace carls::simd::HWY_NAMESPACE {

constexpr size_t kBlockVectors = kBlockRows / kLanes;
static_assert(kLanes >= 4 && kBlockVectors >= 1);
// The sums of so many vectors of rows and so many queries fill the registers.
constexpr size_t kPassVectors = kLanes == 16 ? 4 : kBlockVectors;
constexpr size_t kPassRows = kPassVectors * kLanes;
constexpr size_t kPassQueries = kLanes == 16 ? 6 : 8 / kBlockVectors;

using RowTag = hn::Repartition<uint8_t, IntTag>;
using QueryTag = hn::Repartition<int8_t, IntTag>;

// The running products of a vector of rows with one query.
#ifdef CARLS_NARROW_SUMS
class Sums {
 public:
  HWY_INLINE void Start(int32_t offset) {
    halves_ = reinterpret_cast<Halves>(hn::Set(kInt, offset).raw);
  }
  HWY_INLINE void Add(hn::Vec<RowTag> rows, hn::Vec<QueryTag> query) {
    halves_ += reinterpret_cast<Halves>(
        hn::SatWidenMulPairwiseAdd(kHalf, rows, query).raw);
    // Else GCC makes all of a round's products first, and runs out of
    // registers.
    asm volatile("" : "+v"(halves_));
  }
  HWY_INLINE Ints Total() const {
    const hn::Vec<decltype(kHalf)> halves = {
        reinterpret_cast<decltype(Ints::raw)>(halves_)};
    return hn::WidenMulPairwiseAdd(kInt, halves, hn::Set(kHalf, 1));
  }

 private:
  static constexpr hn::Repartition<int16_t, IntTag> kHalf{};
  // In Highway's own type, GCC copies each sum to another register every round.
  using Halves = uint16_t __attribute__((vector_size(sizeof(Ints))));
  Halves halves_;
};
#else
class Sums {
 public:
  HWY_INLINE void Start(int32_t offset) { sums_ = hn::Set(kInt, offset); }
  HWY_INLINE void Add(hn::Vec<RowTag> rows, hn::Vec<QueryTag> query) {
#if HWY_ARCH_X86
    // Around the intrinsic, GCC copies each sum twice a round.
    asm("vpdpbusd %2, %1, %0"
        : "+v"(sums_.raw)
        : "v"(rows.raw), "v"(query.raw));
#else
    sums_ = hn::SumOfMulQuadAccumulate(kInt, rows, query, sums_);
#endif
  }
  HWY_INLINE Ints Total() const { return sums_; }

 private:
  Ints sums_;
};
#endif

// Asks for a tile's cache lines, a few at a time.
class Fetcher {
 public:
  Fetcher(const Tile& tile, size_t block_bytes, size_t steps)
      : next_(tile.blocks),
        end_(tile.blocks + (tile.rows + kBlockRows - 1) / kBlockRows),
        block_bytes_(block_bytes),
        step_bytes_(((end_ - next_) * block_bytes / kCacheLine + steps - 1) /
                    steps * kCacheLine) {}

  HWY_INLINE void Step() {
    for (size_t left = step_bytes_; left > 0 && next_ != end_;) {
      const size_t stop = std::min(block_bytes_, offset_ + left);
      const uint8_t* const block = *next_;
      for (size_t at = offset_; at < stop; at += kCacheLine)
        PrefetchLine(block + at);
      left -= stop - offset_;
      offset_ = stop == block_bytes_ ? 0 : stop;
      next_ += stop == block_bytes_;
    }
  }

 private:
  const uint8_t* const* next_;
  const uint8_t* const* const end_;
  const size_t block_bytes_;
  const size_t step_bytes_;
  size_t offset_ = 0;
};

// What all passes over a tile share.
struct Work {
  const Screen& screen;
  // Its last block is repeated, up to a multiple of kPassRows.
  const Tile& tile;
  size_t groups;
  Fetcher fetcher;
};

// What one pass over a tile finds for each of its queries.
struct alignas(kCacheLine) Findings {
  // The integer products over the segments so far.
  int32_t products[kPassQueries][kMostTileRows];
  // In multiples of the query's scale, as are the thresholds and shifts.
  float bounds[kPassQueries][kMostTileRows];
  // A bit for each row that is below the threshold.
  uint64_t ruled_out[kPassQueries][kMostTileRows / 64];
  float thresholds[kPassQueries];
  float shifts[kPassQueries];
  float norms[kPassQueries];
  float errors[kPassQueries];
};

template <size_t kQueries, class Body>
HWY_INLINE void ForSums(const Body& body) {
  CARLS_UNROLL for (size_t q = 0; q < kQueries; ++q) {
    CARLS_UNROLL for (size_t v = 0; v < kPassVectors; ++v) body(q, v);
  }
}

// Sets the bits of the rows in vector `v` from `row`, which starts a block.
// Vectors must come in order.
HWY_INLINE void StoreBits(hn::Mask<FloatTag> mask, size_t row, size_t v,
                          uint64_t* words) {
  uint8_t* byte = reinterpret_cast<uint8_t*>(words) + row / 8 + v * kLanes / 8;
  if (v * kLanes % 8 == 0) {
    hn::StoreMaskBits(kFloat, mask, byte);
  } else {
    *byte |= hn::BitsFromMask(kFloat, mask) << v * kLanes % 8;
  }
}

// Multiplies one segment of the tile's rows with kQueries queries. The last
// segment turns the products into bounds, while they are still in registers.
template <size_t kQueries, bool kLast>
HWY_NOINLINE void MultiplySegment(Work& work, size_t segment,
                                  const Target* HWY_RESTRICT targets,
                                  Findings* HWY_RESTRICT found) {
  const size_t first = segment * kSegmentGroups;
  const size_t groups = std::min(kSegmentGroups, work.groups - first);
  const size_t tile_rows = work.tile.rows;
  const bool cosine = work.screen.cosine, shifted = work.screen.shifted;
  const int32_t* codes[kQueries];
  int32_t offsets[kQueries];
  for (size_t q = 0; q < kQueries; ++q) {
    codes[q] = &targets[q].query->codes[first];
    offsets[q] = targets[q].query->offsets[segment];
  }
  for (size_t row = 0; row < tile_rows; row += kPassRows) {
    work.fetcher.Step();
    // Vector v's part of each line of its block.
    const uint8_t* starts[kPassVectors];
    CARLS_UNROLL for (size_t v = 0; v < kPassVectors; ++v) {
      starts[v] = work.tile.blocks[row / kBlockRows + v / kBlockVectors] +
                  v % kBlockVectors * 4 * kLanes;
    }
    Sums sums[kQueries][kPassVectors];
    ForSums<kQueries>([&](size_t q, size_t v) CARLS_INLINE_LAMBDA {
      sums[q][v].Start(offsets[q]);
    });
    const auto add_group = [&](size_t g) CARLS_INLINE_LAMBDA {
      hn::Vec<RowTag> rows[kPassVectors];
      CARLS_UNROLL for (size_t v = 0; v < kPassVectors; ++v) {
        rows[v] = hn::LoadU(RowTag(), starts[v] + sizeof(BlockHeader) +
                                          4 * kBlockRows * (first + g));
      }
      ForSums<kQueries>([&](size_t q, size_t v) CARLS_INLINE_LAMBDA {
        sums[q][v].Add(rows[v],
                       hn::BitCast(QueryTag(), hn::Set(kInt, codes[q][g])));
      });
    };
    // Unrolled whole or not at all: in between, GCC copies the sums about.
    if (kNarrow && groups == kSegmentGroups) {
      CARLS_UNROLL for (size_t g = 0; g < kSegmentGroups; ++g) add_group(g);
    } else {
      _Pragma("GCC unroll 1") for (size_t g = 0; g < groups; ++g) add_group(g);
    }
    const auto total = [&](size_t q, size_t v) CARLS_INLINE_LAMBDA {
      if (!kNarrow || segment == 0) return sums[q][v].Total();
      return hn::Add(sums[q][v].Total(),
                     hn::Load(kInt, found->products[q] + row + v * kLanes));
    };
    if (!kLast) {
      ForSums<kQueries>([&](size_t q, size_t v) CARLS_INLINE_LAMBDA {
        hn::Store(total(q, v), kInt, found->products[q] + row + v * kLanes);
      });
      continue;
    }
    CARLS_UNROLL for (size_t v = 0; v < kPassVectors; ++v) {
      const BlockHeader& header = HeaderOf(starts[v]);
      const Ints roundings =
          hn::LoadU(kInt, reinterpret_cast<const int32_t*>(header.roundings));
      const Floats steps = hn::BitCast(kFloat, hn::ShiftLeft<16>(roundings));
      // The step's bits only add to it.
      const Floats errors = hn::BitCast(kFloat, roundings);
      const Floats factors = Whole{}.Load(header.cosine_factors);
      Floats norms = Whole{}.Load(header.norms);
      if (cosine) norms = hn::Mul(norms, factors);
      CARLS_UNROLL for (size_t q = 0; q < kQueries; ++q) {
        const Floats slack =
            hn::MulAdd(errors, Splat(found->norms[q]), Splat(found->errors[q]));
        Floats bounds = hn::Mul(
            hn::MulAdd(hn::ConvertTo(kFloat, total(q, v)), steps, slack),
            norms);
        if (HWY_UNLIKELY(shifted))
          bounds = hn::MulAdd(factors, Splat(found->shifts[q]), bounds);
        Whole{}.Store(bounds, found->bounds[q] + row + v * kLanes);
        StoreBits(hn::Lt(bounds, Splat(found->thresholds[q])), row, v,
                  found->ruled_out[q]);
      }
    }
  }
}

// Appends those of 64 rows from `row` on whose bit is set.
HWY_INLINE void Report(const Work& work, const Target& target,
                       const float* bounds, size_t row, uint64_t bits) {
  const float scale = target.query->scale, margin = target.margin;
  const double unit = work.screen.unit;
  const auto ids = [&](size_t at) CARLS_INLINE_LAMBDA {
    return HeaderOf(work.tile.blocks[at / kBlockRows]).ids + at % kBlockRows;
  };
  Candidates list = *target.candidates;
  // As before there is a threshold.
  if (bits == ~uint64_t{0} && unit >= FLT_MIN && unit <= FLT_MAX) {
    for (size_t at = row; at < row + 64; at += kLanes, list.count += kLanes) {
      hn::StoreU(hn::LoadU(kInt, ids(at)), kInt, list.rows + list.count);
      const Floats own =
          hn::MulAdd(Whole{}.Load(bounds + at), Splat(scale), Splat(margin));
      Whole{}.Store(hn::Mul(own, Splat(unit)), list.bounds + list.count);
    }
    bits = 0;
  }
  for (; bits != 0; bits &= bits - 1) {
    const size_t at = row + hwy::Num0BitsBelowLS1Bit_Nonzero64(bits);
    list.rows[list.count] = *ids(at);
    list.bounds[list.count++] = (bounds[at] * scale + margin) * unit;
  }
  target.candidates->count = list.count;
}

template <size_t kQueries>
HWY_INLINE void ScreenPass(Work& work, const Target* targets) {
  Findings found;
  const double per_unit = 1 / work.screen.unit;
  for (size_t q = 0; q < kQueries; ++q) {
    const Target& target = targets[q];
    const float per_scale = 1 / target.query->scale;
    // Scores past the end of float32 may yet differ.
    found.thresholds[q] =
        (std::min(target.threshold, FLT_MAX) * per_unit - target.margin) *
        per_scale;
    found.shifts[q] = target.shift * per_scale;
    found.norms[q] = target.query->norm;
    found.errors[q] = target.query->error;
  }
  size_t segment = 0;
  for (; kNarrow && (segment + 1) * kSegmentGroups < work.groups; ++segment)
    MultiplySegment<kQueries, false>(work, segment, targets, &found);
  MultiplySegment<kQueries, true>(work, segment, targets, &found);

  // Hits are rare and fall at random, so they are listed without a branch.
  struct Hits {
    uint64_t bits;
    uint32_t query;
    uint32_t row;
  } hits[kQueries * kMostTileRows / 64];
  size_t count = 0;
  for (uint32_t row = 0; row < work.tile.rows; row += 64) {
    const uint64_t present =
        ~uint64_t{0} >> (64 - std::min<size_t>(64, work.tile.rows - row));
    CARLS_UNROLL for (uint32_t q = 0; q < kQueries; ++q) {
      const uint64_t bits = present & ~found.ruled_out[q][row / 64];
      hits[count] = {bits, q, row};
      count += bits != 0;
    }
  }
  for (size_t i = 0; i < count; ++i) {
    const auto [bits, q, row] = hits[i];
    Report(work, targets[q], found.bounds[q], row, bits);
  }
}

void ScreenTile(const Screen& screen, const Tile& given, const Tile& next) {
  Tile tile = given;
  const size_t blocks = (tile.rows + kBlockRows - 1) / kBlockRows;
  for (size_t b = blocks; b * kBlockRows % kPassRows != 0; ++b)
    tile.blocks[b] = tile.blocks[b - 1];
  // All steps of all passes share the fetching of the next tile.
  const size_t groups = CodeGroups(screen.dim);
  const size_t steps = (screen.target_count + kPassQueries - 1) / kPassQueries *
                       ((groups + kSegmentGroups - 1) / kSegmentGroups) *
                       ((tile.rows + kPassRows - 1) / kPassRows);
  if (steps == 0) return;
  Work work = {screen, tile, groups, {next, BlockBytes(screen.dim), steps}};

  size_t q = 0;
  const auto pass = [&](auto size) CARLS_INLINE_LAMBDA {
    for (; q + size <= screen.target_count; q += size)
      ScreenPass<size>(work, screen.targets + q);
  };
  pass(Constant<kPassQueries>());
  pass(Constant<2>());
  pass(Constant<1>());
}

}  // namespace carls::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace carls::simd {

HWY_EXPORT(ScreenTile);
void ScreenTile(const Screen& screen, const Tile& tile, const Tile& next) {
  HWY_DYNAMIC_DISPATCH(ScreenTile)(screen, tile, next);
}

}  // namespace carls::simd
#endif
