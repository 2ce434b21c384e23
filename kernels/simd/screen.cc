#include "kernels/simd/screen.h"

#include <cfloat>
#include <cmath>
#include <cstring>

#include "kernels/simd/prefetch.h"
#include "kernels/simd/targets.h"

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

// Fetching goes in steps this short, since a burst would hold up the
// arithmetic.
constexpr size_t kStepGroups = kNarrow ? kSegmentGroups : 8;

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
    // Around the intrinsic, GCC copies each sum twice a round. With a member
    // for an operand, it keeps all sums in memory.
    auto sums = sums_.raw;
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(rows.raw), "v"(query.raw));
    sums_.raw = sums;
#else
    sums_ = hn::SumOfMulQuadAccumulate(kInt, rows, query, sums_);
#endif
  }
  HWY_INLINE Ints Total() const { return sums_; }

 private:
  Ints sums_;
};
#endif

// Asks for the cache lines that a screen will read of a tile, a few at a time.
class Fetcher {
 public:
  Fetcher(const Screen& screen, const Tile& tile, size_t steps) {
    // With few queries, few blocks have a row to report.
    const size_t skipped = screen.target_count > 4 ? 0
                           : screen.cosine
                               ? offsetof(BlockHeader, cosine_factors)
                               : offsetof(BlockHeader, scales);
    const size_t coarse =
        CoarseBytes(screen.dim) + screen.biased * kLineBytes - skipped;
    const size_t fine = screen.coarse ? 0 : FineBytes(screen.dim);
    const size_t blocks = (tile.rows + kBlockRows - 1) / kBlockRows;
    for (size_t b = blocks; b-- > 0;) {
      if (fine > 0) runs_[count_++] = {tile.blocks[b].fine, fine};
      runs_[count_++] = {tile.blocks[b].coarse + skipped, coarse};
    }
    step_bytes_ = (blocks * (coarse + fine) / kCacheLine + steps - 1) / steps *
                  kCacheLine;
  }

  HWY_INLINE void Step() {
    for (size_t left = step_bytes_; left > 0 && count_ > 0;) {
      Run& run = runs_[count_ - 1];
      const size_t bytes = std::min(left, run.bytes);
      for (size_t at = 0; at < bytes; at += kCacheLine)
        PrefetchLine(run.start + at);
      run = {run.start + bytes, run.bytes - bytes};
      count_ -= run.bytes == 0;
      left -= bytes;
    }
  }

 private:
  struct Run {
    const uint8_t* start;
    size_t bytes;
  };

  Run runs_[2 * kMostTileBlocks];  // The last is the next.
  size_t count_ = 0;
  size_t step_bytes_;
};

// What all passes over a tile share.
struct Work {
  Work(const Screen& screen, const Tile& tile, const Tile& next, size_t steps)
      : screen(screen),
        rows(tile.rows),
        groups(CodeGroups(screen.dim)),
        fetcher(screen, next, steps) {}

  const Screen& screen;
  size_t rows;
  size_t groups;
  double per_unit = 1 / screen.unit;
  Fetcher fetcher;
  // Of each block. The last is repeated, up to a multiple of kPassRows.
  const BlockHeader* headers[kMostTileBlocks];
  const uint8_t* codes[kMostTileBlocks];
  size_t reached = 0;
};

HWY_INLINE Ints LoadWords(const void* from) {
  return hn::LoadU(kInt, static_cast<const int32_t*>(from));
}

// The upper or lower four bits of each byte, in the lower.
template <bool kUpper>
HWY_INLINE Ints HalvesOf(Ints words) {
  return hn::And(kUpper ? hn::ShiftRight<4>(words) : words,
                 hn::Set(kInt, kLowHalves));
}

// Writes a block's whole codes, a line for each group.
HWY_INLINE void Assemble(Block block, size_t groups, uint8_t* HWY_RESTRICT to) {
  const uint8_t* coarse = block.coarse + sizeof(BlockHeader);
  for (size_t g = 0; g + 1 < groups; g += 2) {
    CARLS_UNROLL for (size_t v = 0; v < kBlockVectors; ++v) {
      const size_t at = g / 2 * kLineBytes + v * sizeof(Ints);
      const Ints upper = LoadWords(coarse + at);
      const Ints lower = LoadWords(block.fine + at);
      int32_t* first =
          reinterpret_cast<int32_t*>(to + g * kLineBytes) + v * kLanes;
      hn::StoreU(hn::Xor(upper, HalvesOf<false>(lower)), kInt, first);
      hn::StoreU(hn::Xor(hn::ShiftLeft<4>(upper), HalvesOf<true>(lower)), kInt,
                 first + kBlockRows);
    }
  }
  if (groups % 2 == 1)
    std::memcpy(to + (groups - 1) * kLineBytes,
                coarse + groups / 2 * kLineBytes, kLineBytes);
}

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
  float bias_weights[kPassQueries];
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
template <size_t kQueries, bool kCoarse, bool kLast>
HWY_NOINLINE void MultiplySegment(Work& work, size_t segment,
                                  const Target* HWY_RESTRICT targets,
                                  Findings* HWY_RESTRICT found) {
  const size_t first = segment * kSegmentGroups;
  const size_t groups = std::min(kSegmentGroups, work.groups - first);
  const size_t tile_rows = work.rows;
  const bool cosine = work.screen.cosine, shifted = work.screen.shifted;
  const size_t to_biases =
      work.screen.biased * CoarseBytes(work.screen.dim) / sizeof(float);
  const int32_t* codes[kQueries];
  int32_t offsets[kQueries];
  for (size_t q = 0; q < kQueries; ++q) {
    codes[q] = &targets[q].query->codes[first];
    offsets[q] = targets[q].query->offsets[kCoarse][segment];
  }
  for (size_t row = 0; row < tile_rows; row += kPassRows) {
    // Vector v's part of each line of its block.
    const uint8_t* starts[kPassVectors];
    CARLS_UNROLL for (size_t v = 0; v < kPassVectors; ++v) {
      starts[v] = work.codes[row / kBlockRows + v / kBlockVectors] +
                  (kCoarse ? first / 2 : first) * kLineBytes +
                  v % kBlockVectors * sizeof(Ints);
    }
    Sums sums[kQueries][kPassVectors];
    ForSums<kQueries>([&](size_t q, size_t v) CARLS_INLINE_LAMBDA {
      sums[q][v].Start(offsets[q]);
    });
    const auto add_group = [&](size_t g, const auto& load) CARLS_INLINE_LAMBDA {
      hn::Vec<RowTag> rows[kPassVectors];
      CARLS_UNROLL for (size_t v = 0; v < kPassVectors; ++v) rows[v] =
          hn::BitCast(RowTag(), load(v));
      ForSums<kQueries>([&](size_t q, size_t v) CARLS_INLINE_LAMBDA {
        sums[q][v].Add(rows[v],
                       hn::BitCast(QueryTag(), hn::Set(kInt, codes[q][g])));
      });
    };
    const auto add_line = [&](size_t line) CARLS_INLINE_LAMBDA {
      const auto load = [&](size_t v) CARLS_INLINE_LAMBDA {
        return LoadWords(starts[v] + line * kLineBytes);
      };
      if (!kCoarse) return add_group(line, load);
      add_group(2 * line, [&](size_t v) CARLS_INLINE_LAMBDA {
        return HalvesOf<true>(load(v));
      });
      add_group(2 * line + 1, [&](size_t v) CARLS_INLINE_LAMBDA {
        return HalvesOf<false>(load(v));
      });
    };
    // Unrolled whole or not at all: in between, GCC copies the sums about.
    if (kNarrow && groups == kSegmentGroups) {
      work.fetcher.Step();
      CARLS_UNROLL for (size_t i = 0; i < kSegmentGroups >> kCoarse; ++i)
          add_line(i);
    } else {
      const size_t lines = (groups + kCoarse) >> kCoarse;
      for (size_t i = 0; i < lines;) {
        work.fetcher.Step();
        const size_t end = std::min(lines, i + (kStepGroups >> kCoarse));
        _Pragma("GCC unroll 1") for (; i < end; ++i) add_line(i);
      }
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
      const BlockHeader& header =
          *work.headers[row / kBlockRows + v / kBlockVectors];
      const size_t lane = v % kBlockVectors * kLanes;
      const Ints first_word = LoadWords(header.scales + lane);
      const Ints second_word = LoadWords(header.norms + lane);
      Floats scales = hn::BitCast(kFloat, hn::ShiftLeft<16>(first_word));
      if (kCoarse) scales = hn::Mul(scales, Splat(kCoarseStep));
      Floats errors = hn::BitCast(
          kFloat, kCoarse ? first_word : hn::ShiftLeft<16>(second_word));
      Floats norms = hn::BitCast(kFloat, second_word), factors = Splat(0);
      if (cosine) {
        factors = Whole{}.Load(header.cosine_factors + lane);
        scales = hn::Mul(scales, factors);
        errors = hn::Mul(errors, factors);
        norms = hn::Mul(norms, factors);
      }
      CARLS_UNROLL for (size_t q = 0; q < kQueries; ++q) {
        const Floats slack =
            hn::MulAdd(errors, Splat(found->norms[q]),
                       hn::Mul(norms, Splat(found->errors[q])));
        Floats bounds =
            hn::MulAdd(hn::ConvertTo(kFloat, total(q, v)), scales, slack);
        if (HWY_UNLIKELY(shifted)) {
          bounds = hn::MulAdd(factors, Splat(found->shifts[q]), bounds);
          if (to_biases > 0)
            bounds = hn::MulAdd(
                Whole{}.Load(reinterpret_cast<const float*>(&header) +
                             to_biases + lane),
                Splat(found->bias_weights[q]), bounds);
        }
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
    return work.headers[at / kBlockRows]->ids + at % kBlockRows;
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

template <size_t kQueries, bool kCoarse>
HWY_INLINE void ScreenPass(Work& work, const Target* targets) {
  Findings found;
  const double per_unit = work.per_unit;
  for (size_t q = 0; q < kQueries; ++q) {
    const Target& target = targets[q];
    const float per_scale = target.query->per_scale;
    // Scores past the end of float32 may yet differ.
    found.thresholds[q] =
        (std::min(target.threshold, FLT_MAX) * per_unit - target.margin) *
        per_scale;
    found.shifts[q] = target.shift * per_scale;
    found.bias_weights[q] = target.bias_weight * per_scale;
    found.norms[q] = work.screen.sureness * target.query->norm;
    found.errors[q] = work.screen.sureness * target.query->error;
  }
  size_t segment = 0;
  for (; kNarrow && (segment + 1) * kSegmentGroups < work.groups; ++segment)
    MultiplySegment<kQueries, kCoarse, false>(work, segment, targets, &found);
  MultiplySegment<kQueries, kCoarse, true>(work, segment, targets, &found);

  // Hits are rare and fall at random, so they are listed without a branch.
  struct Hits {
    uint64_t bits;
    uint32_t query;
    uint32_t row;
  } hits[kQueries * kMostTileRows / 64];
  size_t count = 0;
  for (uint32_t row = 0; row < work.rows; row += 64) {
    const uint64_t present =
        ~uint64_t{0} >> (64 - std::min<size_t>(64, work.rows - row));
    CARLS_UNROLL for (uint32_t q = 0; q < kQueries; ++q) {
      const uint64_t bits = present & ~found.ruled_out[q][row / 64];
      hits[count] = {bits, q, row};
      count += bits != 0;
    }
  }
  for (size_t i = 0; i < count; ++i) {
    const auto [bits, q, row] = hits[i];
    Report(work, targets[q], found.bounds[q], row, bits);
    if (work.screen.reached)
      work.screen.reached[work.reached++] = targets + q - work.screen.targets;
  }
}

template <bool kCoarse>
HWY_INLINE size_t ScreenCodes(const Screen& screen, const Tile& tile,
                              const Tile& next) {
  // Splitting the coarse codes takes registers.
  constexpr size_t kQueries =
      kCoarse ? std::min<size_t>(kPassQueries, 4) : kPassQueries;
  const size_t blocks = (tile.rows + kBlockRows - 1) / kBlockRows;
  // All steps of all passes share the fetching of the next tile.
  const size_t groups = CodeGroups(screen.dim);
  const size_t steps = (screen.target_count + kQueries - 1) / kQueries *
                       ((groups + kStepGroups - 1) / kStepGroups) *
                       ((tile.rows + kPassRows - 1) / kPassRows);
  if (steps == 0) return 0;
  Work work(screen, tile, next, steps);
  for (size_t b = 0; b < blocks; ++b) {
    work.headers[b] = &tile.blocks[b].header();
    work.codes[b] = tile.blocks[b].coarse + sizeof(BlockHeader);
    if (kCoarse) continue;
    uint8_t* whole = screen.scratch + b * groups * kLineBytes;
    Assemble(tile.blocks[b], groups, whole);
    work.codes[b] = whole;
  }
  for (size_t b = blocks; b * kBlockRows % kPassRows != 0; ++b) {
    work.headers[b] = work.headers[b - 1];
    work.codes[b] = work.codes[b - 1];
  }

  size_t q = 0;
  const auto pass = [&](auto size) CARLS_INLINE_LAMBDA {
    for (; q + size <= screen.target_count; q += size)
      ScreenPass<size, kCoarse>(work, screen.targets + q);
  };
  pass(Constant<kQueries>());
  if constexpr (kQueries > 4) pass(Constant<4>());
  pass(Constant<2>());
  pass(Constant<1>());
  return work.reached;
}

size_t ScreenTile(const Screen& screen, const Tile& tile, const Tile& next) {
  return screen.coarse ? ScreenCodes<true>(screen, tile, next)
                       : ScreenCodes<false>(screen, tile, next);
}

// Appends the chosen lanes to `to`, which is no further on than their source.
template <class Access, class Vector, class Mask, class T>
HWY_INLINE size_t AppendChosen(Access access, Vector values, Mask chosen,
                               T* to) {
  access.Store(
      hn::Compress(values, hn::RebindMask(hn::DFromV<Vector>(), chosen)), to);
  return hn::CountTrue(kFloat, chosen);
}

size_t ListFrom(const Candidates& candidates, float least, int32_t* rows) {
  const Candidates list = candidates;
  size_t count = 0;
  ForVectors(0, list.count, [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
    const auto kept = hn::Ge(access.LoadOr(NAN, list.bounds + i), Splat(least));
    count +=
        AppendChosen(access, access.Load(list.rows + i), kept, rows + count);
  });
  return count;
}

void KeepBetween(Candidates& candidates, float low, float high) {
  const Candidates list = candidates;
  size_t count = 0;
  ForVectors(0, list.count, [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
    const Floats own = access.LoadOr(NAN, list.bounds + i);
    const auto kept =
        hn::And(hn::Ge(own, Splat(low)), hn::Lt(own, Splat(high)));
    AppendChosen(access, own, kept, list.bounds + count);
    count += AppendChosen(access, access.Load(list.rows + i), kept,
                          list.rows + count);
  });
  candidates.count = count;
}

}  // namespace carls::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace carls::simd {

CARLS_DISPATCH(ScreenTile);
CARLS_DISPATCH(ListFrom);
CARLS_DISPATCH(KeepBetween);

}  // namespace carls::simd
#endif
