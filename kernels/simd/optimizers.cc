#include "kernels/simd/optimizers.h"

#include <cfloat>
#include <cmath>
#include <vector>

#include "kernels/simd/prefetch.h"
#include "kernels/simd/targets.h"
#include "kernels/simd/vectors.h"

#define HWY_TARGET_INCLUDE "kernels/simd/optimizers.cc"
#include "hwy/foreach_target.h"
#include "kernels/simd/stored-inl.h"

HWY_BEFORE_NAMESPACE();
namespace carls::simd::HWY_NAMESPACE {

// Sums rows' gradients, one at a time.
template <class Stored>
class GradientSum {
 public:
  GradientSum(size_t dim, float scale)
      : dim_(dim), scale_(scale), memory_(2 * (dim + kLanes)) {}

  // The result is padded with zeros to whole vectors, and good until the next
  // call.
  HWY_INLINE const float* Of(const RowUpdate& row) {
    float* const out = memory_.data();
    const size_t dim = dim_;
    const Floats scale = Splat(scale_);
    const float inverse = row.radial == 0 ? 0 : InverseNormOf(row.values);
    Floats squares = Splat(0);
    ForWeightedSum<Float32>(
        row.vectors, row.coefficients, row.term_count, dim,
        [&](size_t i, auto access, Floats sum) CARLS_INLINE_LAMBDA {
          if (row.radial != 0) {
            const Floats unit =
                hn::Mul(Read<Stored>(access, row.values, i), Splat(inverse));
            sum = hn::MulAdd(unit, Splat(row.radial), sum);
          }
          sum = hn::Mul(sum, scale);
          squares = hn::MulAdd(sum, sum, squares);
          Whole().Store(sum, out + i);
        });
    squares_ = squares;
    return out;
  }

  // Of the last.
  HWY_INLINE float SquaredNorm() const {
    return hn::ReduceSum(kFloat, squares_);
  }

 private:
  HWY_NOINLINE float InverseNormOf(const void* row) {
    float* const values = &memory_[dim_ + kLanes];
    Floats squares = Splat(0);
    ForVectors(0, dim_, [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
      const Floats loaded = Read<Stored>(access, row, i);
      Whole().Store(loaded, values + i);
      squares = hn::MulAdd(loaded, loaded, squares);
    });
    return std::min<double>(
        InverseNorm(values, dim_, hn::ReduceSum(kFloat, squares)), FLT_MAX);
  }

  const size_t dim_;
  const float scale_;
  std::vector<float> memory_;
  Floats squares_;
};

// Random bits for the columns of one row in one step. They do not depend on the
// length of a vector.
class Noise {
 public:
  HWY_INLINE Noise(uint64_t of_step, uint32_t row) {
    uint64_t mixed = (of_step + row) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ mixed >> 32) * 0x94d049bb133111eb;
    first_ = mixed >> 32;
  }

  HWY_INLINE Uints At(size_t column) const {
    constexpr uint32_t kStride = 0x9e3779b9;
    const Uints spread =
        hn::Add(hn::Mul(hn::Iota(kUint, 0), SplatBits(kStride)),
                SplatBits(first_ + column * kStride));
    return hn::Mul(hn::Xor(spread, hn::ShiftRight<15>(spread)),
                   SplatBits(0x846ca68b));
  }

 private:
  uint32_t first_;
};

// value / divisor, but 0 where a zero gradient with no epsilon and no history
// would give 0 / 0.
HWY_INLINE Floats Over(Floats value, Floats divisor) {
  return hn::IfThenZeroElse(hn::Eq(divisor, Splat(0)), hn::Div(value, divisor));
}

// A rule's Start begins a row. Its Next updates one vector of the state, and
// returns the new values. It has kStateRows of state as long as a row.
struct Sgd {
  static constexpr size_t kStateRows = 0;

  template <class Sum>
  HWY_INLINE void Start(float*, const Sum&) {}
  template <class Access>
  HWY_INLINE Floats Next(Access, float*, Floats gradient, Floats values) const {
    return Along(gradient, values);
  }
  HWY_INLINE Floats Along(Floats direction, Floats values) const {
    return hn::NegMulAdd(Splat(rate), direction, values);
  }
  HWY_INLINE Floats OverRoot(Floats value, Floats squares) const {
    return Over(value, hn::Add(hn::Sqrt(squares), Splat(epsilon)));
  }

  size_t dim;
  float rate;
  float epsilon;
};

struct Adagrad : Sgd {
  static constexpr size_t kStateRows = 1;

  template <class Access>
  HWY_INLINE Floats Next(Access access, float* state, Floats gradient,
                         Floats values) const {
    const Floats squares = hn::MulAdd(gradient, gradient, access.Load(state));
    access.Store(squares, state);
    return Along(OverRoot(gradient, squares), values);
  }
};

struct RowwiseAdagrad : Sgd {
  template <class Sum>
  HWY_INLINE void Start(float* state, const Sum& gradient) {
    *state += gradient.SquaredNorm() / dim;
    const float divisor = std::sqrt(*state) + epsilon;
    factor = divisor == 0 ? 0 : 1 / divisor;
  }
  template <class Access>
  HWY_INLINE Floats Next(Access, float*, Floats gradient, Floats values) const {
    return Along(hn::Mul(gradient, Splat(factor)), values);
  }

  float factor = 0;
};

struct Adam : Sgd {
  static constexpr size_t kStateRows = 2;

  template <class Access>
  HWY_INLINE Floats Next(Access access, float* state, Floats gradient,
                         Floats values) const {
    Floats m = access.Load(state);
    Floats v = access.Load(state + dim);
    m = hn::MulAdd(hn::Sub(gradient, m), Splat(1 - beta_1), m);
    v = hn::MulAdd(hn::MulSub(gradient, gradient, v), Splat(1 - beta_2), v);
    access.Store(m, state);
    access.Store(v, state + dim);
    return Along(OverRoot(m, v), values);
  }

  float beta_1, beta_2;
};

HWY_NOINLINE void RaiseLanes(float* lanes, float power) {
  for (size_t i = 0; i < kLanes; ++i) lanes[i] = std::pow(lanes[i], power);
}

struct Ftrl : Sgd {
  static constexpr size_t kStateRows = 2;

  template <class Access>
  HWY_INLINE Floats Next(Access access, float* state, Floats gradient,
                         Floats values) const {
    const Floats before = access.Load(state + dim);
    const Floats squares = hn::MulAdd(gradient, gradient, before);
    const Floats raised = Raised(squares);
    const Floats growth = hn::Div(hn::Sub(raised, Raised(before)), Splat(rate));
    const Floats shrunk =
        hn::MulAdd(Splat(2 * options.l2_shrinkage), values, gradient);
    const Floats linear =
        hn::Add(access.Load(state), hn::NegMulAdd(growth, values, shrunk));
    access.Store(linear, state);
    access.Store(squares, state + dim);
    const Floats quadratic =
        hn::Add(hn::Div(raised, Splat(rate)),
                Splat(2 * options.l2 + options.beta / rate));
    const Floats clipped =
        hn::Clamp(linear, Splat(-options.l1), Splat(options.l1));
    return Over(hn::Sub(clipped, linear), quadratic);
  }

  HWY_INLINE Floats Raised(Floats squares) const {
    if (options.learning_rate_power == -0.5f) return hn::Sqrt(squares);
    float lanes[kLanes];
    Whole().Store(squares, lanes);
    RaiseLanes(lanes, -options.learning_rate_power);
    return Whole().Load(lanes);
  }

  Optimizer::Ftrl options;
};

template <class Stored, class Rule>
HWY_NOINLINE float Descend(const Descent& descent, const RowUpdate* rows,
                           size_t count, Rule rule) {
  using Element = typename Stored::Element;
  const Optimizer& optimizer = descent.optimizer;
  const size_t dim = rule.dim;
  const size_t state_floats = optimizer.StateFloats(dim);
  const size_t distance = PrefetchDistance(dim + state_floats);
  const Floats decay = Splat(descent.Decay());
  for (size_t r = 0; r < std::min(count, distance); ++r) {
    PrefetchRow(rows[r].values, dim * sizeof(Element));
    PrefetchRow(rows[r].state, state_floats * sizeof(float));
  }
  GradientSum<Stored> sum(dim, descent.scale);
  // Compared as integers, NaN is above infinity and cannot get lost.
  Ints largest = hn::Zero(kInt);
  for (size_t r = 0; r < count; ++r) {
    const RowUpdate row = rows[r];
    const RowUpdate& ahead = rows[std::min(r + distance, count - 1)];
    const auto* coming_values = static_cast<const Element*>(ahead.values);
    const float* coming_state = ahead.state;
    PrefetchLine(coming_values + dim - 1);
    if (state_floats > 0) PrefetchLine(coming_state + state_floats - 1);
    if (ahead.term_count > 0) __builtin_prefetch(ahead.vectors[0]);
    const float* gradient = sum.Of(row);
    rule.Start(row.state, sum);
    const Noise noise(descent.noise, row.number);
    ForVectors(0, dim, [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
      // Line by line between the arithmetic, which a burst would hold up.
      if (i * sizeof(Element) % kCacheLine == 0)
        PrefetchLine(coming_values + i);
      for (size_t s = 0;
           s != Rule::kStateRows && i * sizeof(float) % kCacheLine == 0; ++s)
        PrefetchLine(coming_state + s * dim + i);
      const Floats before = Read<Stored>(access, row.values, i);
      const Floats after = rule.Next(
          access, Rule::kStateRows == 0 ? nullptr : row.state + i,
          Whole().Load(gradient + i), hn::NegMulAdd(decay, before, before));
      largest = hn::Max(largest, hn::BitCast(kInt, hn::Abs(after)));
      access.Store(Stored::Round(after, noise.At(i)),
                   static_cast<Element*>(row.values) + i);
    });
  }
  return hwy::BitCastScalar<float>(hn::ReduceMax(kInt, largest));
}

float UpdateRows(const Descent& descent, ValueType type, const RowUpdate* rows,
                 size_t count, size_t dim) {
  const Optimizer& optimizer = descent.optimizer;
  const Sgd common = {dim, optimizer.RateAt(descent.step), optimizer.epsilon};
  const auto descend = [&](auto rule) CARLS_INLINE_LAMBDA {
    return WithStored(type, [&](auto stored) CARLS_INLINE_LAMBDA {
      return Descend<decltype(stored)>(descent, rows, count, rule);
    });
  };
  switch (optimizer.rule) {
    case Optimizer::Rule::kSgd:
      break;
    case Optimizer::Rule::kAdagrad:
      return descend(Adagrad{common});
    case Optimizer::Rule::kRowwiseAdagrad:
      return descend(RowwiseAdagrad{common});
    case Optimizer::Rule::kAdam:
      return descend(Adam{common, optimizer.beta_1, optimizer.beta_2});
    case Optimizer::Rule::kFtrl:
      return descend(Ftrl{common, optimizer.ftrl});
  }
  return descend(common);
}

double SumSquaredGradients(ValueType type, const RowUpdate* rows, size_t count,
                           size_t dim, float scale) {
  return WithStored(type, [&](auto stored) CARLS_INLINE_LAMBDA {
    GradientSum<decltype(stored)> gradient(dim, scale);
    double sum = 0;
    for (size_t r = 0; r < count; ++r) {
      gradient.Of(rows[r]);
      sum += gradient.SquaredNorm();
    }
    return sum;
  });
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

CARLS_DISPATCH(UpdateRows);
CARLS_DISPATCH(SumSquaredGradients);

}  // namespace carls::simd
#endif
