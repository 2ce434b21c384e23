#include "kernels/simd/screen.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernels/simd/prefetch.h"
#include "kernels/simd/targets.h"
#include "kernels/simd/vectors.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/screen.cc"
#include "hwy/foreach_target.h"
#include "kernels/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace carls::simd::HWY_NAMESPACE {

// Without a four-byte dot product in hardware, the fastest way is to add pairs
// of products in 16-bit lanes. Each such lane sums half the codes of a segment.
// Its partial sums may wrap; the total fits, because those halves of the row
// and of the query each have a norm of at most 181 after rounding.
#undef CARLS_NARROW_SUMS
#if HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3_DL
#define CARLS_NARROW_SUMS
constexpr bool kNarrow = true;
#else
constexpr bool kNarrow = false;
#endif
constexpr size_t kSegmentGroups = kNarrow ? 16 : 1 << 16;
constexpr size_t kSegment = 4 * kSegmentGroups;
constexpr float kHalfNorm = 178;
constexpr float kLargestCode = 127;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
// Rows are stored unsigned, which the instructions need.
constexpr int kRowBias = 128;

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
  // What to start from, for these amounts in the two halves.
  static int32_t Offset(int32_t first, int32_t second) {
    return (static_cast<uint32_t>(first) & 0xffff) |
           static_cast<uint32_t>(second) << 16;
  }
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
  static int32_t Offset(int32_t first, int32_t second) {
    return first + second;
  }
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

struct BlockHeader {
  // These two are relative to the norm, so that they also serve cosines.
  float scales[kBlockRows];
  float errors[kBlockRows];
  float norms[kBlockRows];
};

struct Rounding {
  float scale;
  float error;
  float norm;
};

// Rounds x to multiples of a scale of at least `least_scale`, and hands each
// group of four codes, plus `bias`, to put(group, bytes).
template <class Put>
HWY_INLINE Rounding Round(const float* x, size_t dim, float least_scale,
                          int bias, const Put& put) {
  float squares = 0;
  float largest_half = 0;
  for (size_t begin = 0; begin < dim; begin += kSegment) {
    Floats sum = Splat(0);
    ForVectors(begin, std::min(dim, begin + kSegment),
               [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
                 const Floats value = access.Load(x + i);
                 sum = hn::MulAdd(value, value, sum);
               });
    const auto first_half = hn::RebindMask(
        kFloat,
        hn::Lt(hn::And(hn::Iota(kInt, 0), hn::Set(kInt, 3)), hn::Set(kInt, 2)));
    const float first =
        hn::ReduceSum(kFloat, hn::IfThenElseZero(first_half, sum));
    const float second =
        hn::ReduceSum(kFloat, hn::IfThenZeroElse(first_half, sum));
    largest_half = std::max({largest_half, first, second});
    squares += first + second;
  }
  const float scale =
      std::max(least_scale, kNarrow ? std::sqrt(largest_half) / kHalfNorm : 0);
  const Floats inverse = Splat(1 / scale);
  const hn::Rebind<uint8_t, FloatTag> byte_tag;
  Floats errors = Splat(0);
  ForVectors(0, dim, [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
    const Floats value = access.Load(x + i);
    const Ints codes = hn::NearestInt(hn::Mul(value, inverse));
    const Floats error =
        hn::NegMulAdd(hn::ConvertTo(kFloat, codes), Splat(scale), value);
    errors = hn::MulAdd(error, error, errors);
    const Ints biased = hn::Add(codes, hn::Set(kInt, bias));
    uint8_t bytes[kLanes];
    hn::StoreU(
        hn::TruncateTo(byte_tag,
                       hn::BitCast(hn::RebindToUnsigned<IntTag>(), biased)),
        byte_tag, bytes);
    for (size_t at = 0; at < kLanes && i + at < dim; at += 4) {
      put((i + at) / 4, bytes + at);
    }
  });
  return {scale, std::sqrt(hn::ReduceSum(kFloat, errors)), std::sqrt(squares)};
}

void EncodeRow(const float* row, size_t dim, size_t place, uint8_t* block) {
  auto* header = reinterpret_cast<BlockHeader*>(block);
  const float largest = simd::MaxAbs(row, dim);
  if (!IsModerate(largest)) {
    // A scale of zero cancels whatever codes are there.
    header->scales[place] = 0;
    header->errors[place] = largest == 0 ? 0 : kInfinity;
    header->norms[place] = largest == 0 ? 0 : 1;
    return;
  }
  uint8_t* codes = block + sizeof(BlockHeader) + 4 * place;
  const Rounding rounding =
      Round(row, dim, largest / kLargestCode, kRowBias,
            [&](size_t group, const uint8_t* bytes) CARLS_INLINE_LAMBDA {
              std::memcpy(codes + group * 4 * kBlockRows, bytes, 4);
            });
  header->scales[place] = rounding.scale / rounding.norm;
  header->errors[place] = rounding.error / rounding.norm;
  header->norms[place] = rounding.norm;
}

CodedQuery EncodeQuery(const float* query, size_t dim) {
  // The floor serves a query of zeros.
  float largest = std::max(simd::MaxAbs(query, dim), 1e-6f);
  // Two neighbours share the range of one code, so that a narrow sum of their
  // products cannot saturate.
  for (size_t i = 0; kNarrow && i + 1 < dim; i += 2) {
    largest = std::max(largest, std::abs(query[i]) + std::abs(query[i + 1]));
  }
  CodedQuery coded;
  const size_t groups = CodeGroups(dim);
  coded.codes.resize(groups);
  const Rounding rounding = Round(
      query, dim, largest / kLargestCode, 0,
      [&](size_t group, const uint8_t* bytes)
          CARLS_INLINE_LAMBDA { std::memcpy(&coded.codes[group], bytes, 4); });
  coded.scale = rounding.scale;
  coded.norm = (rounding.norm + rounding.error) / coded.scale;
  coded.error =
      (rounding.error + RoundingSlack(dim) * rounding.norm) / coded.scale;

  // Each sum starts at the value that cancels the rows' bias.
  const auto* codes = reinterpret_cast<const int8_t*>(coded.codes.data());

  for (size_t begin = 0; begin < 4 * groups; begin += kSegment) {
    int32_t halves[2] = {0, 0};
    for (size_t i = begin; i < std::min(4 * groups, begin + kSegment); ++i) {
      halves[i / 2 % 2] -= kRowBias * codes[i];
    }
    coded.offsets.push_back(Sums::Offset(halves[0], halves[1]));
  }
  return coded;
}

// The blocks being screened, and the next ones, which are fetched meanwhile.
struct Tile {
  const uint8_t* blocks;
  size_t rows;  // A multiple of kStripRows.
  size_t block_bytes;
  size_t groups;
  bool cosine;
  uintptr_t prefetch;
  size_t prefetch_step;
};

// What one pass over a tile finds for each of its queries.
struct alignas(kCacheLine) Findings {
  // The integer products over the segments so far.
  int32_t products[kPassQueries][kMostScreenRows];
  // In multiples of the query's scale, as are the thresholds.
  float bounds[kPassQueries][kMostScreenRows];
  // A bit for each row that is below the threshold.
  uint64_t ruled_out[kPassQueries][kMostScreenRows / 64];
  float thresholds[kPassQueries];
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
HWY_NOINLINE void MultiplySegment(Tile& tile, size_t segment,
                                  const CodedQuery* HWY_RESTRICT queries,
                                  Findings* HWY_RESTRICT found) {
  const size_t first = segment * kSegmentGroups;
  const size_t groups = std::min(kSegmentGroups, tile.groups - first);
  const size_t block_bytes = tile.block_bytes;
  const int32_t* codes[kQueries];
  for (size_t q = 0; q < kQueries; ++q) codes[q] = &queries[q].codes[first];
  uintptr_t prefetch = (tile.prefetch + kCacheLine - 1) & ~(kCacheLine - 1);
  for (size_t row = 0; row < tile.rows; row += kPassRows) {
    const uint8_t* const start = tile.blocks + row / kBlockRows * block_bytes;
    // Vector v's part of any array that has four bytes for a block's rows.
    const auto place = [&](size_t v, size_t offset) CARLS_INLINE_LAMBDA {
      return start + v / kBlockVectors * block_bytes +
             v % kBlockVectors * 4 * kLanes + offset;
    };
    Sums sums[kQueries][kPassVectors];
    ForSums<kQueries>([&](size_t q, size_t v) CARLS_INLINE_LAMBDA {
      sums[q][v].Start(queries[q].offsets[segment]);
    });
    const uintptr_t due = tile.prefetch += tile.prefetch_step * groups;
    for (; prefetch < due; prefetch += kCacheLine) PrefetchLine(prefetch);
    const auto add_group = [&](size_t g) CARLS_INLINE_LAMBDA {
      hn::Vec<RowTag> rows[kPassVectors];
      CARLS_UNROLL for (size_t v = 0; v < kPassVectors; ++v) {
        rows[v] = hn::LoadU(
            RowTag(),
            place(v, sizeof(BlockHeader) + 4 * kBlockRows * (first + g)));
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
      const auto* header = reinterpret_cast<const BlockHeader*>(place(v, 0));
      const Floats scales = Whole{}.Load(header->scales);
      const Floats errors = Whole{}.Load(header->errors);
      const Floats norms = tile.cosine ? Splat(1) : Whole{}.Load(header->norms);
      CARLS_UNROLL for (size_t q = 0; q < kQueries; ++q) {
        const Floats slack =
            hn::MulAdd(errors, Splat(queries[q].norm), Splat(queries[q].error));
        const Floats bounds = hn::Mul(
            hn::MulAdd(hn::ConvertTo(kFloat, total(q, v)), scales, slack),
            norms);
        Whole{}.Store(bounds, found->bounds[q] + row + v * kLanes);
        StoreBits(hn::Lt(bounds, Splat(found->thresholds[q])), row, v,
                  found->ruled_out[q]);
      }
    }
  }
}

template <size_t kQueries>
HWY_INLINE void ScreenPass(Tile& tile, int32_t first_row, size_t row_count,
                           const CodedQuery* queries, const float* thresholds,
                           Candidates* const* candidates) {
  Findings found;
  for (size_t q = 0; q < kQueries; ++q)
    found.thresholds[q] = thresholds[q] / queries[q].scale;
  size_t segment = 0;
  for (; kNarrow && (segment + 1) * kSegmentGroups < tile.groups; ++segment)
    MultiplySegment<kQueries, false>(tile, segment, queries, &found);
  MultiplySegment<kQueries, true>(tile, segment, queries, &found);

  // Hits are rare and fall at random, so they are listed without a branch.
  struct Hits {
    uint64_t bits;
    uint32_t query;
    uint32_t row;
  } hits[kQueries * kMostScreenRows / 64];
  size_t count = 0;
  for (uint32_t row = 0; row < row_count; row += 64) {
    const uint64_t present =
        ~uint64_t{0} >> (64 - std::min<size_t>(64, row_count - row));
    CARLS_UNROLL for (uint32_t q = 0; q < kQueries; ++q) {
      const uint64_t bits = present & ~found.ruled_out[q][row / 64];
      hits[count] = {bits, q, row};
      count += bits != 0;
    }
  }
  for (size_t i = 0; i < count; ++i) {
    auto [bits, q, row] = hits[i];
    const float scale = queries[q].scale;
    Candidates list = *candidates[q];
    if (bits == ~uint64_t{0}) {  // As before there is a threshold.
      for (size_t at = row; at < row + 64; at += kLanes, list.count += kLanes) {
        hn::StoreU(hn::Iota(kInt, first_row + at), kInt,
                   list.rows + list.count);
        Whole{}.Store(hn::Mul(Whole{}.Load(found.bounds[q] + at), Splat(scale)),
                      list.bounds + list.count);
      }
      bits = 0;
    }
    for (; bits != 0; bits &= bits - 1) {
      const uint32_t at = row + hwy::Num0BitsBelowLS1Bit_Nonzero64(bits);
      list.rows[list.count] = first_row + at;
      list.bounds[list.count++] = found.bounds[q][at] * scale;
    }
    candidates[q]->count = list.count;
  }
}

void ScreenBlocks(const uint8_t* blocks, int32_t first_row, size_t row_count,
                  size_t dim, const CodedQuery* queries, bool cosine,
                  Screen screen) {
  const size_t rows = (row_count + kStripRows - 1) / kStripRows * kStripRows;
  Tile tile = {blocks, rows, BlockBytes(dim), CodeGroups(dim), cosine, 0, 0};
  // The passes share the fetching of the next tile.
  const size_t all_groups =
      (screen.query_count + kPassQueries - 1) / kPassQueries * tile.groups;
  tile.prefetch = reinterpret_cast<uintptr_t>(blocks) +
                  rows / kBlockRows * tile.block_bytes;
  tile.prefetch_step =
      (kPassRows / kBlockRows * tile.block_bytes + all_groups - 1) / all_groups;

  size_t q = 0;
  const auto pass = [&](auto size) CARLS_INLINE_LAMBDA {
    for (; q + size <= screen.query_count; q += size) {
      ScreenPass<size>(tile, first_row, row_count, queries + q,
                       screen.thresholds + q, screen.candidates + q);
    }
  };
  pass(Constant<kPassQueries>());
  pass(Constant<2>());
  pass(Constant<1>());
}

void ScreenProducts(const float* products, const int32_t* rows,
                    size_t row_count, const float* factors, const float* slacks,
                    Screen screen) {
  for (size_t r = 0; r < row_count; ++r, products += screen.query_count) {
    ForVectors(
        0, screen.query_count, [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
          const Floats bounds = hn::MulAdd(access.Load(products + i),
                                           Splat(factors[r]), Splat(slacks[r]));
          // Phrased so that a NaN counts as a hit.
          const auto below =
              hn::Lt(bounds, access.LoadOr(kInfinity, screen.thresholds + i));
          if (HWY_LIKELY(hn::AllTrue(kFloat, below))) return;
          float values[kLanes];
          Whole{}.Store(bounds, values);
          for (uint64_t lanes = hn::BitsFromMask(kFloat, hn::Not(below));
               lanes != 0; lanes &= lanes - 1) {
            const size_t lane = hwy::Num0BitsBelowLS1Bit_Nonzero64(lanes);
            if (i + lane >= screen.query_count) break;
            Candidates& list = *screen.candidates[i + lane];
            list.rows[list.count] = rows[r];
            list.bounds[list.count++] =
                std::isnan(values[lane]) ? kInfinity : values[lane];
          }
        });
  }
}

}  // namespace carls::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace carls::simd {

HWY_EXPORT(EncodeRow);
void EncodeRow(const float* row, size_t dim, size_t place, uint8_t* block) {
  HWY_DYNAMIC_DISPATCH(EncodeRow)(row, dim, place, block);
}

HWY_EXPORT(EncodeQuery);
CodedQuery EncodeQuery(const float* query, size_t dim) {
  return HWY_DYNAMIC_DISPATCH(EncodeQuery)(query, dim);
}

HWY_EXPORT(ScreenBlocks);
void ScreenBlocks(const uint8_t* blocks, int32_t first_row, size_t row_count,
                  size_t dim, const CodedQuery* queries, bool cosine,
                  Screen screen) {
  HWY_DYNAMIC_DISPATCH(ScreenBlocks)(blocks, first_row, row_count, dim, queries,
                                     cosine, screen);
}

HWY_EXPORT(ScreenProducts);
void ScreenProducts(const float* products, const int32_t* rows,
                    size_t row_count, const float* factors, const float* slacks,
                    Screen screen) {
  HWY_DYNAMIC_DISPATCH(ScreenProducts)(products, rows, row_count, factors,
                                       slacks, screen);
}

}  // namespace carls::simd
#endif
