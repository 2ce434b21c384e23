#include "kernels/simd/codes.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/simd/targets.h"
#include "kernels/simd/vectors.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/codes.cc"
#include "hwy/foreach_target.h"
#include "kernels/simd/codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace carls::simd::HWY_NAMESPACE {

constexpr size_t kSegment = 4 * kSegmentGroups;
constexpr float kHalfNorm = 178;
constexpr float kLargestCode = 127;
// Rows are stored unsigned, which the instructions need.
constexpr int kRowBias = 128;

// Rounds a positive float up, to one whose lower half is zero.
HWY_INLINE float Shorten(float value) {
  return hwy::BitCastScalar<float>(
      (hwy::BitCastScalar<uint32_t>(value) + 0xffff) & 0xffff0000);
}

HWY_INLINE uint32_t Pack(float step, float error) {
  return hwy::BitCastScalar<uint32_t>(Shorten(error)) |
         hwy::BitCastScalar<uint32_t>(step) >> 16;
}

struct Rounding {
  float scale;
  float step;  // The scale over the norm, in 16 bits.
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
  const float norm = std::max(std::sqrt(squares), least_scale);
  const float step = Shorten(
      std::max(least_scale, kNarrow ? std::sqrt(largest_half) / kHalfNorm : 0) /
      norm);
  const float scale = step * norm;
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
  return {scale, step, std::sqrt(hn::ReduceSum(kFloat, errors)), norm};
}

void EncodeRow(const float* row, size_t dim, float cosine_factor, size_t place,
               uint8_t* block) {
  BlockHeader& header = HeaderOf(block);
  header.cosine_factors[place] = cosine_factor;
  const float largest = simd::MaxAbs(row, dim);
  if (!IsModerate(largest)) {
    // All of it is error. A step of zero cancels whatever codes are there.
    header.roundings[place] = Pack(0, 1);
    header.norms[place] = largest == 0 ? 0 : 1e-9f;
    return;
  }
  uint8_t* codes = block + sizeof(BlockHeader) + 4 * place;
  const Rounding rounding =
      Round(row, dim, largest / kLargestCode, kRowBias,
            [&](size_t group, const uint8_t* bytes) CARLS_INLINE_LAMBDA {
              std::memcpy(codes + group * 4 * kBlockRows, bytes, 4);
            });
  header.roundings[place] =
      Pack(rounding.step, rounding.error / rounding.norm + 1e-9f);
  header.norms[place] = rounding.norm;
}

void DecodeRow(const uint8_t* block, size_t place, size_t dim, float* row) {
  const hn::FixedTag<int32_t, 4> ints;
  const hn::Rebind<float, decltype(ints)> floats;
  const hn::Rebind<uint8_t, decltype(ints)> bytes;
  const uint8_t* codes = block + sizeof(BlockHeader) + 4 * place;
  for (size_t g = 0; g < CodeGroups(dim); ++g, codes += 4 * kBlockRows) {
    const auto group = hn::PromoteTo(ints, hn::LoadU(bytes, codes));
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
    coded.offsets.push_back(kNarrow ? (halves[0] & 0xffff) |
                                          static_cast<uint32_t>(halves[1]) << 16
                                    : halves[0] + halves[1]);
  }
  return coded;
}

}  // namespace carls::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace carls::simd {

HWY_EXPORT(EncodeRow);
void EncodeRow(const float* row, size_t dim, float cosine_factor, size_t place,
               uint8_t* block) {
  HWY_DYNAMIC_DISPATCH(EncodeRow)(row, dim, cosine_factor, place, block);
}

HWY_EXPORT(DecodeRow);
void DecodeRow(const uint8_t* block, size_t place, size_t dim, float* row) {
  HWY_DYNAMIC_DISPATCH(DecodeRow)(block, place, dim, row);
}

// The header, too, has four bytes for each place in each of its lines.
void CopyRow(const uint8_t* from_block, size_t from_place, size_t dim,
             uint8_t* to_block, size_t to_place) {
  for (size_t line = 0; line < BlockBytes(dim); line += 4 * kBlockRows)
    std::memmove(to_block + line + 4 * to_place,
                 from_block + line + 4 * from_place, 4);
}

HWY_EXPORT(EncodeQuery);
CodedQuery EncodeQuery(const float* query, size_t dim) {
  return HWY_DYNAMIC_DISPATCH(EncodeQuery)(query, dim);
}

}  // namespace carls::simd
#endif
