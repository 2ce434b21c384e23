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
constexpr size_t kSegmentGroups = 16;
constexpr size_t kSegment = 4 * kSegmentGroups;
constexpr float kHalfNorm = 178;
constexpr float kLargestCode = 127;
// Rows are stored unsigned, which the instructions need.
constexpr int kRowBias = 128;

constexpr size_t kBlockVectors = kBlockRows / kLanes;
static_assert(kLanes >= 4 && kBlockVectors >= 1);

using RowTag = hn::Repartition<uint8_t, IntTag>;
using QueryTag = hn::Repartition<int8_t, IntTag>;

// The running products of a vector of rows with one query.
#if HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3_DL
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
    sums_ = hn::SumOfMulQuadAccumulate(kInt, rows, query, sums_);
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
      std::max(least_scale, std::sqrt(largest_half) / kHalfNorm);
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
    header->errors[place] =
        largest == 0 ? 0 : std::numeric_limits<float>::infinity();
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
  // Two neighbours share the range of one code, so that a pair of products
  // cannot saturate. The floor serves a query of zeros.
  float largest_pair = 1e-6f;
  for (size_t i = 0; i < dim; i += 2) {
    const float next = i + 1 < dim ? query[i + 1] : 0;
    largest_pair = std::max(largest_pair, std::abs(query[i]) + std::abs(next));
  }
  CodedQuery coded;
  const size_t groups = CodeGroups(dim);
  coded.codes.resize(groups);
  const Rounding rounding = Round(
      query, dim, largest_pair / kLargestCode, 0,
      [&](size_t group, const uint8_t* bytes)
          CARLS_INLINE_LAMBDA { std::memcpy(&coded.codes[group], bytes, 4); });
  coded.scale = rounding.scale;
  coded.norm = rounding.norm + rounding.error;
  coded.error = rounding.error + RoundingSlack(dim) * rounding.norm;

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
  size_t block_count;
  size_t block_bytes;
  size_t groups;
  uintptr_t prefetch;
  size_t prefetch_step;
};

template <size_t kQueries, class Body>
HWY_INLINE void ForSums(const Body& body) {
  CARLS_UNROLL for (size_t q = 0; q < kQueries; ++q) {
    CARLS_UNROLL for (size_t v = 0; v < kBlockVectors; ++v) body(q, v);
  }
}

// Adds one segment's share to the integer products of the tile's rows with
// kQueries queries. The first segment starts them.
template <size_t kQueries>
HWY_NOINLINE void MultiplySegment(
    Tile& tile, size_t segment, const CodedQuery* queries,
    int32_t (*HWY_RESTRICT products)[kMostScreenRows]) {
  const size_t first = segment * kSegmentGroups;
  const size_t groups = std::min(kSegmentGroups, tile.groups - first);
  const int32_t* codes[kQueries];
  for (size_t q = 0; q < kQueries; ++q) codes[q] = &queries[q].codes[first];
  uintptr_t prefetch = (tile.prefetch + kCacheLine - 1) & ~(kCacheLine - 1);
  for (size_t b = 0; b < tile.block_count; ++b) {
    const uint8_t* line = tile.blocks + b * tile.block_bytes +
                          sizeof(BlockHeader) + first * 4 * kBlockRows;
    Sums sums[kQueries][kBlockVectors];
    ForSums<kQueries>([&](size_t q, size_t v) CARLS_INLINE_LAMBDA {
      sums[q][v].Start(queries[q].offsets[segment]);
    });
    const uintptr_t due = tile.prefetch += tile.prefetch_step * groups;
    for (; prefetch < due; prefetch += kCacheLine)
      __builtin_prefetch(reinterpret_cast<const void*>(prefetch), 0, 2);
    const auto add_group = [&](size_t g) CARLS_INLINE_LAMBDA {
      hn::Vec<RowTag> rows[kBlockVectors];
      CARLS_UNROLL for (size_t v = 0; v < kBlockVectors; ++v) rows[v] =
          hn::LoadU(RowTag(), line + 4 * (g * kBlockRows + v * kLanes));
      ForSums<kQueries>([&](size_t q, size_t v) CARLS_INLINE_LAMBDA {
        sums[q][v].Add(rows[v],
                       hn::BitCast(QueryTag(), hn::Set(kInt, codes[q][g])));
      });
    };
    // Unrolled whole or not at all: in between, GCC copies the sums about.
    if (groups == kSegmentGroups) {
      CARLS_UNROLL for (size_t g = 0; g < kSegmentGroups; ++g) add_group(g);
    } else {
      _Pragma("GCC unroll 1") for (size_t g = 0; g < groups; ++g) add_group(g);
    }
    ForSums<kQueries>([&](size_t q, size_t v) CARLS_INLINE_LAMBDA {
      int32_t* out = products[q] + b * kBlockRows + v * kLanes;
      const Ints before = segment == 0 ? hn::Zero(kInt) : hn::LoadU(kInt, out);
      hn::StoreU(hn::Add(before, sums[q][v].Total()), kInt, out);
    });
  }
}

// Calls report(lane, bound) for the lanes that are not below the threshold.
template <class Report>
HWY_INLINE void ForHits(Floats bounds, Floats thresholds,
                        const Report& report) {
  // Phrased so that a NaN counts as a hit.
  const auto below = hn::Lt(bounds, thresholds);
  if (HWY_LIKELY(hn::AllTrue(kFloat, below))) return;
  float values[kLanes];
  Whole{}.Store(bounds, values);
  for (uint64_t lanes = hn::BitsFromMask(kFloat, hn::Not(below)); lanes != 0;
       lanes &= lanes - 1) {
    const uint32_t lane = hwy::Num0BitsBelowLS1Bit_Nonzero64(lanes);
    report(lane, values[lane]);
  }
}

template <bool kCosine>
HWY_INLINE Hit* FindHits(const Tile& tile, const int32_t* products,
                         const CodedQuery& query, uint32_t query_number,
                         float threshold, Hit* hits) {
  const Floats scale = Splat(query.scale);
  const Floats norm = Splat(query.norm);
  const Floats error = Splat(query.error);
  const uint8_t* block = tile.blocks;
  const uint32_t rows = tile.block_count * kBlockRows;
  const size_t block_bytes = tile.block_bytes;
  for (uint32_t first = 0; first < rows;
       first += kBlockRows, block += block_bytes) {
    const auto* header = reinterpret_cast<const BlockHeader*>(block);
    CARLS_UNROLL for (uint32_t at = 0; at < kBlockRows; at += kLanes) {
      Floats bounds = hn::MulAdd(
          hn::ConvertTo(kFloat, hn::LoadU(kInt, products + first + at)),
          hn::Mul(Whole{}.Load(header->scales + at), scale),
          hn::MulAdd(Whole{}.Load(header->errors + at), norm, error));
      if (!kCosine) bounds = hn::Mul(bounds, Whole{}.Load(header->norms + at));
      ForHits(bounds, Splat(threshold),
              [&](uint32_t lane, float bound) CARLS_INLINE_LAMBDA {
                *hits++ = {query_number, first + at + lane, bound};
              });
    }
  }
  return hits;
}

size_t ScreenBlocks(const uint8_t* blocks, size_t block_count, size_t dim,
                    const CodedQuery* queries, bool cosine, Screen screen) {
  constexpr size_t kMostQueries = 8 / kBlockVectors;
  Tile tile = {blocks, block_count, BlockBytes(dim), CodeGroups(dim), 0, 0};
  // The passes share the fetching of the next tile.
  const size_t all_groups =
      (screen.query_count + kMostQueries - 1) / kMostQueries * tile.groups;
  tile.prefetch =
      reinterpret_cast<uintptr_t>(blocks + block_count * tile.block_bytes);
  tile.prefetch_step = (tile.block_bytes + all_groups - 1) / all_groups;

  Hit* hits = screen.hits;
  alignas(kCacheLine) int32_t products[kMostQueries][kMostScreenRows];
  for (size_t first = 0, count; first < screen.query_count; first += count) {
    const size_t left = screen.query_count - first;
    count = left >= kMostQueries ? kMostQueries : std::min<size_t>(left, 2);
    const auto multiply = count == kMostQueries ? MultiplySegment<kMostQueries>
                          : count == 2          ? MultiplySegment<2>
                                                : MultiplySegment<1>;
    for (size_t segment = 0; segment * kSegmentGroups < tile.groups;
         ++segment) {
      multiply(tile, segment, queries + first, products);
    }
    for (size_t q = first; q < first + count; ++q) {
      hits = cosine ? FindHits<true>(tile, products[q - first], queries[q], q,
                                     screen.thresholds[q], hits)
                    : FindHits<false>(tile, products[q - first], queries[q], q,
                                      screen.thresholds[q], hits);
    }
  }
  return hits - screen.hits;
}

size_t ScreenProducts(const float* products, size_t row_count,
                      const float* factors, const float* slacks,
                      Screen screen) {
  Hit* hits = screen.hits;
  for (uint32_t row = 0; row < row_count; ++row) {
    const float* row_products = products + row * screen.query_count;
    ForVectors(0, screen.query_count,
               [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
                 const Floats bounds =
                     hn::MulAdd(access.Load(row_products + i),
                                Splat(factors[row]), Splat(slacks[row]));
                 ForHits(bounds,
                         access.LoadOr(std::numeric_limits<float>::infinity(),
                                       screen.thresholds + i),
                         [&](uint32_t lane, float bound) CARLS_INLINE_LAMBDA {
                           const uint32_t query = i + lane;
                           if (query < screen.query_count)
                             *hits++ = {query, row, bound};
                         });
               });
  }
  return hits - screen.hits;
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
size_t ScreenBlocks(const uint8_t* blocks, size_t block_count, size_t dim,
                    const CodedQuery* queries, bool cosine, Screen screen) {
  return HWY_DYNAMIC_DISPATCH(ScreenBlocks)(blocks, block_count, dim, queries,
                                            cosine, screen);
}

HWY_EXPORT(ScreenProducts);
size_t ScreenProducts(const float* products, size_t row_count,
                      const float* factors, const float* slacks,
                      Screen screen) {
  return HWY_DYNAMIC_DISPATCH(ScreenProducts)(products, row_count, factors,
                                              slacks, screen);
}

}  // namespace carls::simd
#endif
