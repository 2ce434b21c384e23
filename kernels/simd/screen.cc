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

constexpr bool kHasQuadProduct = !HWY_ARCH_X86 || HWY_TARGET <= HWY_AVX3_DL;
constexpr size_t kBlockVectors = kBlockRows / kLanes;
static_assert(kLanes >= 4 && kBlockVectors >= 1);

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
  const size_t run = kHasQuadProduct ? 4 * groups : kSegment;
  for (size_t begin = 0; begin < 4 * groups; begin += run) {
    int32_t halves[2] = {0, 0};
    for (size_t i = begin; i < std::min(4 * groups, begin + run); ++i) {
      halves[i / 2 % 2] -= kRowBias * codes[i];
    }
    const uint32_t wrapped = (static_cast<uint32_t>(halves[0]) & 0xffff) |
                             static_cast<uint32_t>(halves[1]) << 16;
    coded.offsets.push_back(kHasQuadProduct ? halves[0] + halves[1] : wrapped);
  }
  return coded;
}

// The integer products of a block's rows with kQueries queries.
template <size_t kQueries>
HWY_INLINE void MultiplyCodes(const uint8_t* codes, size_t groups,
                              const CodedQuery* queries,
                              Ints (&products)[kQueries][kBlockVectors]) {
  const hn::Repartition<uint8_t, IntTag> row_tag;
  const hn::Repartition<int8_t, IntTag> query_tag;
  const int32_t* query_codes[kQueries];
  CARLS_UNROLL for (size_t q = 0; q < kQueries; ++q) {
    query_codes[q] = queries[q].codes.data();
  }
  const auto for_groups = [&](size_t begin, size_t end,
                              const auto& add) CARLS_INLINE_LAMBDA {
    for (size_t group = begin; group < end; ++group) {
      const uint8_t* line = codes + group * 4 * kBlockRows;
      hn::Vec<decltype(row_tag)> rows[kBlockVectors];
      CARLS_UNROLL for (size_t v = 0; v < kBlockVectors; ++v) {
        rows[v] = hn::LoadU(row_tag, line + v * 4 * kLanes);
      }
      CARLS_UNROLL for (size_t q = 0; q < kQueries; ++q) {
        const auto query =
            hn::BitCast(query_tag, hn::Set(kInt, query_codes[q][group]));
        CARLS_UNROLL for (size_t v = 0; v < kBlockVectors; ++v) {
          add(q, v, rows[v], query);
        }
      }
    }
  };
  const auto for_sums = [](const auto& body) CARLS_INLINE_LAMBDA {
    CARLS_UNROLL for (size_t q = 0; q < kQueries; ++q) {
      CARLS_UNROLL for (size_t v = 0; v < kBlockVectors; ++v) body(q, v);
    }
  };

  for_sums([&](size_t q, size_t v) CARLS_INLINE_LAMBDA {
    products[q][v] = hn::Set(kInt, kHasQuadProduct ? queries[q].offsets[0] : 0);
  });
  if constexpr (kHasQuadProduct) {
    for_groups(
        0, groups,
        [&](size_t q, size_t v, auto row, auto query) CARLS_INLINE_LAMBDA {
          products[q][v] =
              hn::SumOfMulQuadAccumulate(kInt, row, query, products[q][v]);
        });
    return;
  }
  const hn::Repartition<int16_t, IntTag> half_tag;
  for (size_t begin = 0; begin < groups; begin += kSegmentGroups) {
    hn::Vec<decltype(half_tag)> halves[kQueries][kBlockVectors];
    for_sums([&](size_t q, size_t v) CARLS_INLINE_LAMBDA {
      halves[q][v] = hn::BitCast(
          half_tag, hn::Set(kInt, queries[q].offsets[begin / kSegmentGroups]));
    });
    for_groups(
        begin, std::min(groups, begin + kSegmentGroups),
        [&](size_t q, size_t v, auto row, auto query) CARLS_INLINE_LAMBDA {
          halves[q][v] = hn::Add(
              halves[q][v], hn::SatWidenMulPairwiseAdd(half_tag, row, query));
        });
    for_sums([&](size_t q, size_t v) CARLS_INLINE_LAMBDA {
      products[q][v] = hn::Add(products[q][v], hn::SumsOf2(halves[q][v]));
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

struct BlockScreen {
  const uint8_t* blocks;
  size_t block_count;
  size_t dim;
  const CodedQuery* queries;
  bool cosine;
  const float* thresholds;
};

template <size_t kQueries>
HWY_NOINLINE Hit* ScreenQueries(const BlockScreen& screen, uint32_t first,
                                Hit* hits) {
  const size_t block_bytes = BlockBytes(screen.dim);
  const CodedQuery* queries = screen.queries + first;
  for (size_t b = 0; b < screen.block_count; ++b) {
    const uint8_t* block = screen.blocks + b * block_bytes;
    Ints products[kQueries][kBlockVectors];
    MultiplyCodes<kQueries>(block + sizeof(BlockHeader), CodeGroups(screen.dim),
                            queries, products);
    const auto* header = reinterpret_cast<const BlockHeader*>(block);
    CARLS_UNROLL for (size_t v = 0; v < kBlockVectors; ++v) {
      const Floats scales = Whole{}.Load(header->scales + v * kLanes);
      const Floats errors = Whole{}.Load(header->errors + v * kLanes);
      const Floats norms =
          screen.cosine ? Splat(1) : Whole{}.Load(header->norms + v * kLanes);
      const uint32_t row = b * kBlockRows + v * kLanes;
      CARLS_UNROLL for (uint32_t q = 0; q < kQueries; ++q) {
        const Floats margins =
            hn::MulAdd(errors, Splat(queries[q].norm), Splat(queries[q].error));
        const Floats bounds =
            hn::MulAdd(hn::ConvertTo(kFloat, products[q][v]),
                       hn::Mul(scales, Splat(queries[q].scale)), margins);
        ForHits(hn::Mul(bounds, norms), Splat(screen.thresholds[first + q]),
                [&](uint32_t lane, float bound) CARLS_INLINE_LAMBDA {
                  *hits++ = {first + q, row + lane, bound};
                });
      }
    }
  }
  return hits;
}

size_t ScreenBlocks(const uint8_t* blocks, size_t block_count, size_t dim,
                    const CodedQuery* queries, bool cosine, Screen screen) {
  constexpr size_t kTile = 8 / kBlockVectors;
  const BlockScreen work = {blocks,  block_count, dim,
                            queries, cosine,      screen.thresholds};
  Hit* hits = screen.hits;
  size_t q = 0;
  for (; q + kTile <= screen.query_count; q += kTile) {
    hits = ScreenQueries<kTile>(work, q, hits);
  }
  for (; q + 2 <= screen.query_count; q += 2)
    hits = ScreenQueries<2>(work, q, hits);
  if (q < screen.query_count) hits = ScreenQueries<1>(work, q, hits);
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
