#include "kernels/simd/optimizers.h"

#include "kernels/simd/prefetch.h"
#include "kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/optimizers.cc"
#include "hwy/foreach_target.h"
#include "kernels/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace carls::simd::HWY_NAMESPACE {

// `direction(slots, offset, access, gradient)` updates one vector of a row's
// slots and returns what the learning rate multiplies.
template <class Direction>
HWY_INLINE void Descend(const Optimizer& optimizer, const RowUpdate* rows,
                        size_t count, size_t dim, const Direction& direction) {
  const size_t slot_floats = optimizer.SlotFloats(dim);
  const size_t distance = PrefetchDistance(dim + slot_floats);
  const Floats rate = Splat(optimizer.learning_rate);
  for (size_t r = 0; r < std::min(count, distance); ++r) {
    PrefetchRow(rows[r].values, dim);
    PrefetchRow(rows[r].slots, slot_floats);
  }
  for (size_t r = 0; r < count; ++r) {
    const RowUpdate row = rows[r];
    // Line by line between the arithmetic, which a burst would hold up.
    const RowUpdate ahead = rows[std::min(r + distance, count - 1)];
    PrefetchLine(ahead.values + dim - 1);
    if (slot_floats > 0) PrefetchLine(ahead.slots + dim - 1);
    __builtin_prefetch(ahead.vectors[0]);
    ForWeightedSum(
        row.vectors, row.coefficients, row.term_count, dim,
        [&](size_t i, auto access, Floats gradient) CARLS_INLINE_LAMBDA {
          if (i * sizeof(float) % kCacheLine == 0) {
            PrefetchLine(ahead.values + i);
            if (slot_floats > 0) PrefetchLine(ahead.slots + i);
          }
          const Floats step = direction(row.slots, i, access, gradient);
          access.Store(hn::NegMulAdd(rate, step, access.Load(row.values + i)),
                       row.values + i);
        });
  }
}

void UpdateRows(const Optimizer& optimizer, const RowUpdate* rows, size_t count,
                size_t dim) {
  const Floats epsilon = Splat(optimizer.epsilon);
  const auto sgd = [](float*, size_t, auto, Floats gradient)
                       CARLS_INLINE_LAMBDA { return gradient; };
  const auto adagrad = [&](float* slots, size_t i, auto access,
                           Floats gradient) CARLS_INLINE_LAMBDA {
    const Floats squares =
        hn::MulAdd(gradient, gradient, access.Load(slots + i));
    access.Store(squares, slots + i);
    const Floats divisor = hn::Add(hn::Sqrt(squares), epsilon);
    // With no epsilon and no history, a zero gradient would give 0 / 0.
    return hn::IfThenZeroElse(hn::Eq(divisor, Splat(0)),
                              hn::Div(gradient, divisor));
  };
  switch (optimizer.rule) {
    case Optimizer::Rule::kSgd:
      return Descend(optimizer, rows, count, dim, sgd);
    case Optimizer::Rule::kAdagrad:
      return Descend(optimizer, rows, count, dim, adagrad);
  }
}

}  // namespace carls::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace carls::simd {

HWY_EXPORT(UpdateRows);
void UpdateRows(const Optimizer& optimizer, const RowUpdate* rows, size_t count,
                size_t dim) {
  HWY_DYNAMIC_DISPATCH(UpdateRows)(optimizer, rows, count, dim);
}

}  // namespace carls::simd
#endif
