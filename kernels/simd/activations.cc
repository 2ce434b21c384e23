#include "kernels/simd/activations.h"

#include "kernels/simd/targets.h"

#define HWY_TARGET_INCLUDE "kernels/simd/activations.cc"
#include "hwy/foreach_target.h"
#include "kernels/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace carls::simd::HWY_NAMESPACE {

constexpr float kNothing = -std::numeric_limits<float>::infinity();
// Longer sums go on in double precision.
constexpr size_t kFloatSumLength = 1024;

// exp(x) for x <= 0, to about two ulps. Zero where it would be denormal.
HWY_INLINE Floats Exp(Floats x) {
  // Adding 1.5 · 2^23 rounds to an integer, which lands in the low bits.
  const Floats rounder = Splat(12582912.0f + 127.0f);
  const Floats biased = hn::MulAdd(x, Splat(1.44269504f), rounder);
  const Floats twos = hn::Sub(biased, rounder);
  // ln 2 in two parts, the first so short that its product is exact.
  Floats rest = hn::NegMulAdd(twos, Splat(0.693359375f), x);
  rest = hn::NegMulAdd(twos, Splat(-2.12194440e-4f), rest);
  Floats series = Splat(1.0f / 720);
  CARLS_UNROLL
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = hn::MulAdd(series, rest, Splat(term));
  }
  const Floats power =
      hn::BitCast(kFloat, hn::ShiftLeft<23>(hn::BitCast(kInt, biased)));
  return hn::IfThenZeroElse(hn::Lt(x, Splat(-86.0f)), hn::Mul(series, power));
}

// log(1 + x) for x in [0, 1], as 2 · atanh(x / (2 + x)).
HWY_INLINE Floats Log1p(Floats x) {
  const Floats z = hn::Div(x, hn::Add(x, Splat(2)));
  const Floats square = hn::Mul(z, z);
  Floats series = Splat(2.0f / 13);
  CARLS_UNROLL
  for (float term : {2.0f / 11, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) {
    series = hn::MulAdd(series, square, Splat(term));
  }
  return hn::Mul(series, z);
}

ExpSum Exponentiate(float* scores, const float* biases, size_t count) {
  const auto logits = [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
    return hn::Add(access.LoadOr(kNothing, scores + i),
                   access.Load(biases + i));
  };
  Floats most = Splat(std::numeric_limits<float>::lowest());
  ForVectors(0, count, [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
    most = hn::Max(logits(i, access), most);
  });
  ExpSum result = {hn::ReduceMax(kFloat, most), 0};
  const Floats shift = Splat(result.shift);
  for (size_t begin = 0; begin < count; begin += kFloatSumLength) {
    Floats sum = Splat(0);
    ForVectors(begin, std::min(count, begin + kFloatSumLength),
               [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
                 const Floats value = Exp(hn::Sub(logits(i, access), shift));
                 access.Store(value, scores + i);
                 sum = hn::Add(sum, value);
               });
    result.sum += hn::ReduceSum(kFloat, sum);
  }
  return result;
}

SigmoidSums Sigmoids(float* scores, const float* biases, const float* weights,
                     size_t count) {
  SigmoidSums sums;
  for (size_t begin = 0; begin < count; begin += kFloatSumLength) {
    Floats softplus_sum = Splat(0);
    Floats sigmoid_sum = Splat(0);
    ForVectors(begin, std::min(count, begin + kFloatSumLength),
               [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
                 const Floats logit =
                     hn::Add(access.Load(scores + i), access.Load(biases + i));
                 const Floats weight = access.Load(weights + i);
                 const auto positive = hn::Gt(logit, Splat(0));
                 const Floats small = Exp(hn::Neg(hn::Abs(logit)));
                 const Floats softplus =
                     hn::Add(hn::IfThenElseZero(positive, logit), Log1p(small));
                 const Floats sigmoid = hn::Mul(
                     weight, hn::Div(hn::IfThenElse(positive, Splat(1), small),
                                     hn::Add(small, Splat(1))));
                 access.Store(sigmoid, scores + i);
                 softplus_sum = hn::MulAdd(weight, softplus, softplus_sum);
                 sigmoid_sum = hn::Add(sigmoid_sum, sigmoid);
               });
    sums.softplus += hn::ReduceSum(kFloat, softplus_sum);
    sums.sigmoid += hn::ReduceSum(kFloat, sigmoid_sum);
  }
  return sums;
}

void ExponentiateColumns(float* logits, size_t rows, size_t columns,
                         float* shifts, double* sums) {
  ForVectors(0, columns, [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
    const Floats old_shift = access.Load(shifts + i);
    Floats shift = old_shift;
    for (size_t r = 0; r < rows; ++r) {
      shift = hn::Max(access.Load(logits + r * columns + i), shift);
    }
    Floats sum = Splat(0);
    for (size_t r = 0; r < rows; ++r) {
      float* at = logits + r * columns + i;
      const Floats value = Exp(hn::Sub(access.Load(at), shift));
      access.Store(value, at);
      sum = hn::Add(sum, value);
    }
    access.Store(shift, shifts + i);
    float kept[kLanes], added[kLanes];
    Whole{}.Store(Exp(hn::Sub(old_shift, shift)), kept);
    Whole{}.Store(sum, added);
    for (size_t lane = 0; lane < std::min(kLanes, columns - i); ++lane) {
      sums[i + lane] = sums[i + lane] * kept[lane] + added[lane];
    }
  });
}

void RescaleColumns(float* values, size_t rows, size_t columns,
                    const float* shifts, const float* final_shifts,
                    const float* factors) {
  ForVectors(0, columns, [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
    const Floats factor = hn::Mul(
        access.Load(factors + i),
        Exp(hn::Sub(access.Load(shifts + i), access.Load(final_shifts + i))));
    for (size_t r = 0; r < rows; ++r) {
      float* at = values + r * columns + i;
      access.Store(hn::Mul(access.Load(at), factor), at);
    }
  });
}

}  // namespace carls::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace carls::simd {

CARLS_DISPATCH(Exponentiate);
CARLS_DISPATCH(Sigmoids);
CARLS_DISPATCH(ExponentiateColumns);
CARLS_DISPATCH(RescaleColumns);

}  // namespace carls::simd
#endif
