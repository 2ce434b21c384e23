#include "kernels/simd/codes.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "kernels/simd/targets.h"
#include "kernels/simd/vectors.h"

#define HWY_TARGET_INCLUDE "kernels/simd/codes.cc"
#include "hwy/foreach_target.h"
#include "kernels/simd/codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace carls::simd::HWY_NAMESPACE {

constexpr size_t kSegment = 4 * kSegmentGroups;
constexpr float kRowHalfNorm = 240, kQueryHalfNorm = 132;
constexpr float kLargestRowCode = 119, kLargestQueryCode = 127;
// Rows are stored unsigned, which the instructions need. This puts zero in the
// middle of a coarse step, so that sparse rows are coded well.
constexpr int kCoarseBias = 8;
constexpr int kRowBias = kCoarseStep * kCoarseBias + kCoarseStep / 2;

// Rounds a positive float up, to one whose lower half is zero.
HWY_INLINE float Shorten(float value) {
  return hwy::BitCastScalar<float>(
      (hwy::BitCastScalar<uint32_t>(value) + 0xffff) & 0xffff0000);
}

HWY_INLINE uint32_t Pack(float upper, float lower) {
  return hwy::BitCastScalar<uint32_t>(Shorten(upper)) |
         hwy::BitCastScalar<uint32_t>(Shorten(lower)) >> 16;
}

struct Rounding {
  float scale;  // Of 16 bits.
  float error;
  float coarse_error;
  float norm;
};

// Rounds x to multiples of a scale of at least `least_scale`, and hands each
// group of four codes, plus `bias`, to put(group, word).
template <class Put>
HWY_INLINE Rounding Round(const float* x, size_t dim, float least_scale,
                          float half_norm, int bias, const Put& put) {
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
  const float norm = std::max(std::sqrt(squares), least_scale);
  const float scale = Shorten(
      std::max(least_scale, kNarrow ? std::sqrt(largest_half) / half_norm : 0));
  const Floats inverse = Splat(1 / scale);
  const hn::Rebind<uint8_t, FloatTag> byte_tag;
  Floats errors = Splat(0), coarse_errors = Splat(0);
  ForVectors(0, dim, [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
    const Floats value = access.Load(x + i);
    const auto add_error = [&](Ints codes, Floats& sum) CARLS_INLINE_LAMBDA {
      const Floats error =
          hn::NegMulAdd(hn::ConvertTo(kFloat, codes), Splat(scale), value);
      sum = hn::MulAdd(error, error, sum);
    };
    const Ints codes = hn::NearestInt(hn::Mul(value, inverse));
    add_error(codes, errors);
    add_error(hn::And(hn::Add(codes, hn::Set(kInt, kCoarseStep / 2)),
                      hn::Set(kInt, -kCoarseStep)),
              coarse_errors);
    const Ints biased = hn::Add(codes, hn::Set(kInt, bias));
    uint32_t words[kLanes / 4];
    hn::StoreU(
        hn::TruncateTo(byte_tag,
                       hn::BitCast(hn::RebindToUnsigned<IntTag>(), biased)),
        byte_tag, reinterpret_cast<uint8_t*>(words));
    for (size_t w = 0; w < kLanes / 4 && i + 4 * w < dim; ++w)
      put(i / 4 + w, words[w]);
  });
  return {scale, std::sqrt(hn::ReduceSum(kFloat, errors)),
          std::sqrt(hn::ReduceSum(kFloat, coarse_errors)), norm};
}

// A row's word in the lines of this group.
HWY_INLINE uint32_t& WordOf(uint8_t* lines, size_t group, size_t place) {
  return reinterpret_cast<uint32_t*>(lines + group / 2 * kLineBytes)[place];
}

void EncodeRow(const float* row, size_t dim, float cosine_factor, size_t place,
               Block block) {
  BlockHeader& header = block.header();
  header.cosine_factors[place] = cosine_factor;
  const float largest = simd::MaxAbs(row, dim);
  if (!IsModerate(largest)) {
    // All of it is error. A scale of zero cancels whatever codes are there.
    const float norm = largest == 0 ? 0 : 1e-9f;
    header.scales[place] = Pack(norm, 0);
    header.norms[place] = Pack(norm, norm);
    return;
  }
  const auto put = [&](size_t group, uint32_t word) CARLS_INLINE_LAMBDA {
    uint32_t& coarse = WordOf(block.coarse + sizeof(BlockHeader), group, place);
    const uint32_t first = std::exchange(coarse, word);
    if (group % 2 == 0) return;
    coarse = (first & ~kLowHalves) | (word >> 4 & kLowHalves);
    // What turns the coarse word into each whole one, in the fewest steps.
    WordOf(block.fine, group, place) = (first ^ coarse) | (word ^ coarse << 4)
                                                              << 4;
  };
  const auto [scale, error, coarse_error, norm] =
      Round(row, dim, largest / kLargestRowCode, kRowHalfNorm, kRowBias, put);
  header.scales[place] = Pack(coarse_error + 1e-9f * norm, scale);
  header.norms[place] = Pack(norm, error + 1e-9f * norm);
}

void DecodeRow(Block block, size_t place, size_t dim, float* row) {
  const hn::FixedTag<int32_t, 4> ints;
  const hn::Rebind<float, decltype(ints)> floats;
  const hn::Rebind<uint8_t, decltype(ints)> bytes;
  const size_t groups = CodeGroups(dim);
  for (size_t g = 0; g < groups; ++g) {
    uint32_t word = WordOf(block.coarse + sizeof(BlockHeader), g, place);
    const int shift = g % 2 * 4;
    if ((g | 1) < groups)
      word =
          word << shift ^ (WordOf(block.fine, g, place) >> shift & kLowHalves);
    const auto group = hn::PromoteTo(
        ints, hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(&word)));
    hn::StoreU(hn::ConvertTo(floats, hn::Sub(group, hn::Set(ints, kRowBias))),
               floats, row + 4 * g);
  }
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
  // The coarse codes come in pairs of groups.
  coded.codes.resize(groups + groups % 2);
  const Rounding rounding =
      Round(query, dim, largest / kLargestQueryCode, kQueryHalfNorm, 0,
            [&](size_t group, uint32_t word)
                CARLS_INLINE_LAMBDA { coded.codes[group] = word; });
  coded.scale = rounding.scale;
  coded.per_scale = 1 / coded.scale;
  coded.norm = (rounding.norm + rounding.error) / coded.scale;
  coded.error =
      (rounding.error + RoundingSlack(dim) * rounding.norm) / coded.scale;

  // Each sum starts at the value that cancels the rows' bias.
  const auto* codes = reinterpret_cast<const int8_t*>(coded.codes.data());
  for (size_t begin = 0; begin < 4 * groups; begin += kSegment) {
    uint32_t halves[2] = {0, 0};
    for (size_t i = begin; i < std::min(4 * groups, begin + kSegment); ++i)
      halves[i / 2 % 2] -= codes[i];
    for (const bool coarse : {false, true}) {
      const uint32_t bias = coarse ? kCoarseBias : kRowBias;
      const uint32_t first = bias * halves[0], second = bias * halves[1];
      coded.offsets[coarse].push_back(kNarrow ? (first & 0xffff) | second << 16
                                              : first + second);
    }
  }
  return coded;
}

}  // namespace carls::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace carls::simd {

// The header, too, has four bytes for each place in each of its lines.
void CopyRow(Block from, size_t from_place, size_t dim, Block to,
             size_t to_place) {
  const auto copy = [&](const uint8_t* source, uint8_t* target, size_t bytes) {
    for (size_t line = 0; line < bytes; line += kLineBytes)
      std::memmove(target + line + 4 * to_place, source + line + 4 * from_place,
                   4);
  };
  copy(from.coarse, to.coarse, CoarseBytes(dim));
  copy(from.fine, to.fine, FineBytes(dim));
}

CARLS_DISPATCH(EncodeRow);
CARLS_DISPATCH(DecodeRow);
CARLS_DISPATCH(EncodeQuery);

}  // namespace carls::simd
#endif
