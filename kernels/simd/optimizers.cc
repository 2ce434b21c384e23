#include "kernels/simd/optimizers.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <vector>

#include "kernels/simd/prefetch.h"
#include "kernels/simd/targets.h"
#include "kernels/simd/vectors.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/optimizers.cc"
#include "hwy/foreach_target.h"
#include "kernels/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace carls::simd::HWY_NAMESPACE {

HWY_INLINE float InverseNormOf(const float* row, size_t dim) {
  Floats squares = Splat(0);
  ForVectors(0, dim, [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
    const Floats values = access.Load(row + i);
    squares = hn::MulAdd(values, values, squares);
  });
  return std::min<double>(InverseNorm(row, dim, hn::ReduceSum(kFloat, squares)),
                          FLT_MAX);
}

// Calls use(offset, access, gradient) for each vector of a row's gradient.
template <class Use>
HWY_INLINE void ForGradient(const RowUpdate& row, size_t dim, float scale,
                            const Use& use) {
  const float inverse = row.radial == 0 ? 0 : InverseNormOf(row.values, dim);
  ForWeightedSum(row.vectors, row.coefficients, row.term_count, dim,
                 [&](size_t i, auto access, Floats sum) CARLS_INLINE_LAMBDA {
                   if (row.radial != 0) {
                     const Floats unit =
                         hn::Mul(access.Load(row.values + i), Splat(inverse));
                     sum = hn::MulAdd(unit, Splat(row.radial), sum);
                   }
                   use(i, access, hn::Mul(sum, Splat(scale)));
                 });
}

HWY_INLINE float SquaredGradient(const RowUpdate& row, size_t dim,
                                 float scale) {
  Floats squares = Splat(0);
  ForGradient(row, dim, scale,
              [&](size_t, auto, Floats gradient) CARLS_INLINE_LAMBDA {
                squares = hn::MulAdd(gradient, gradient, squares);
              });
  return hn::ReduceSum(kFloat, squares);
}

// value / (√squares + epsilon), but 0 where a zero gradient with no epsilon and
// no history would give 0 / 0.
HWY_INLINE Floats OverRoot(Floats value, Floats squares, float epsilon) {
  const Floats divisor = hn::Add(hn::Sqrt(squares), Splat(epsilon));
  return hn::IfThenZeroElse(hn::Eq(divisor, Splat(0)), hn::Div(value, divisor));
}

// For each row, `start(row)` returns a function of (offset, access, gradient)
// that updates one vector of the state and returns what the rate multiplies.
// The rule has kStateRows state as long as a row.
template <size_t kStateRows, class Start>
HWY_INLINE void Descend(const Descent& descent, const RowUpdate* rows,
                        size_t count, size_t dim, const Start& start) {
  const Optimizer& optimizer = descent.optimizer;
  const size_t state_floats = optimizer.StateFloats(dim);
  const size_t distance = PrefetchDistance(dim + state_floats);
  const Floats rate = Splat(optimizer.RateAt(descent.step));
  const Floats decay = Splat(optimizer.learning_rate * optimizer.weight_decay);
  const float scale = descent.scale;
  for (size_t r = 0; r < std::min(count, distance); ++r) {
    PrefetchRow(rows[r].values, dim);
    PrefetchRow(rows[r].state, state_floats);
  }
  for (size_t r = 0; r < count; ++r) {
    const RowUpdate row = rows[r];
    const RowUpdate ahead = rows[std::min(r + distance, count - 1)];
    PrefetchLine(ahead.values + dim - 1);
    if (state_floats > 0) PrefetchLine(ahead.state + state_floats - 1);
    __builtin_prefetch(ahead.vectors[0]);
    const auto direction = start(row);
    ForGradient(
        row, dim, scale,
        [&](size_t i, auto access, Floats gradient) CARLS_INLINE_LAMBDA {
          // Line by line between the arithmetic, which a burst would hold up.
          if (i * sizeof(float) % kCacheLine == 0) {
            PrefetchLine(ahead.values + i);
            for (size_t s = 0; s != kStateRows; ++s)
              PrefetchLine(ahead.state + s * dim + i);
          }
          const Floats before = access.Load(row.values + i);
          access.Store(hn::NegMulAdd(rate, direction(i, access, gradient),
                                     hn::NegMulAdd(decay, before, before)),
                       row.values + i);
        });
  }
}

void UpdateRows(const Descent& descent, const RowUpdate* rows, size_t count,
                size_t dim) {
  const Optimizer& optimizer = descent.optimizer;
  const float epsilon = optimizer.epsilon;
  const auto sgd = [](RowUpdate) CARLS_INLINE_LAMBDA {
    return [](size_t, auto, Floats gradient)
               CARLS_INLINE_LAMBDA { return gradient; };
  };
  const auto adagrad = [=](RowUpdate row) CARLS_INLINE_LAMBDA {
    return [=](size_t i, auto access, Floats gradient) CARLS_INLINE_LAMBDA {
      const Floats squares =
          hn::MulAdd(gradient, gradient, access.Load(row.state + i));
      access.Store(squares, row.state + i);
      return OverRoot(gradient, squares, epsilon);
    };
  };
  const auto rowwise_adagrad = [=, scale = descent.scale](
                                   RowUpdate row) CARLS_INLINE_LAMBDA {
    *row.state += SquaredGradient(row, dim, scale) / dim;
    const float divisor = std::sqrt(*row.state) + epsilon;
    const float factor = divisor == 0 ? 0 : 1 / divisor;
    return [=](size_t, auto, Floats gradient)
               CARLS_INLINE_LAMBDA { return hn::Mul(gradient, Splat(factor)); };
  };
  const auto adam =
      [=, new_m = 1 - optimizer.beta_1,
       new_v = 1 - optimizer.beta_2](RowUpdate row) CARLS_INLINE_LAMBDA {
        return [=](size_t i, auto access, Floats gradient) CARLS_INLINE_LAMBDA {
          Floats m = access.Load(row.state + i);
          Floats v = access.Load(row.state + dim + i);
          m = hn::MulAdd(hn::Sub(gradient, m), Splat(new_m), m);
          v = hn::MulAdd(hn::MulSub(gradient, gradient, v), Splat(new_v), v);
          access.Store(m, row.state + i);
          access.Store(v, row.state + dim + i);
          return OverRoot(m, v, epsilon);
        };
      };
  switch (optimizer.rule) {
    case Optimizer::Rule::kSgd:
      return Descend<0>(descent, rows, count, dim, sgd);
    case Optimizer::Rule::kAdagrad:
      return Descend<1>(descent, rows, count, dim, adagrad);
    case Optimizer::Rule::kRowwiseAdagrad:
      return Descend<0>(descent, rows, count, dim, rowwise_adagrad);
    case Optimizer::Rule::kAdam:
      return Descend<2>(descent, rows, count, dim, adam);
  }
}

double SumSquaredGradients(const RowUpdate* rows, size_t count, size_t dim,
                           float scale) {
  double sum = 0;
  for (size_t r = 0; r < count; ++r)
    sum += SquaredGradient(rows[r], dim, scale);
  return sum;
}

}  // namespace carls::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace carls::simd {

float Optimizer::RateAt(int64_t step) const {
  if (rule != Rule::kAdam) return learning_rate;
  return learning_rate * std::sqrt(1 - std::pow(beta_2, step)) /
         (1 - std::pow(beta_1, step));
}

HWY_EXPORT(UpdateRows);
void UpdateRows(const Descent& descent, const RowUpdate* rows, size_t count,
                size_t dim) {
  HWY_DYNAMIC_DISPATCH(UpdateRows)(descent, rows, count, dim);
}

HWY_EXPORT(SumSquaredGradients);
double SumSquaredGradients(const RowUpdate* rows, size_t count, size_t dim,
                           float scale) {
  return HWY_DYNAMIC_DISPATCH(SumSquaredGradients)(rows, count, dim, scale);
}

}  // namespace carls::simd
#endif
