#include "kernels/simd/candidates.h"

#include <cmath>

#include "kernels/simd/targets.h"

#define HWY_TARGET_INCLUDE "kernels/simd/candidates.cc"
#include "hwy/foreach_target.h"
#include "kernels/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace carls::simd::HWY_NAMESPACE {

// Appends the chosen lanes to `to`, which is no further on than their source.
template <class Access, class Vector, class Mask, class T>
HWY_INLINE size_t Append(Access access, Vector values, Mask chosen, T* to) {
  access.Store(
      hn::Compress(values, hn::RebindMask(hn::DFromV<Vector>(), chosen)), to);
  return hn::CountTrue(kFloat, chosen);
}

size_t ListFrom(const Candidates& candidates, float least, int32_t* rows) {
  const Candidates list = candidates;
  size_t count = 0;
  ForVectors(0, list.count, [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
    const auto kept = hn::Ge(access.LoadOr(NAN, list.bounds + i), Splat(least));
    count += Append(access, access.Load(list.rows + i), kept, rows + count);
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
    Append(access, own, kept, list.bounds + count);
    count +=
        Append(access, access.Load(list.rows + i), kept, list.rows + count);
  });
  candidates.count = count;
}

}  // namespace carls::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace carls::simd {

CARLS_DISPATCH(ListFrom);
CARLS_DISPATCH(KeepBetween);

}  // namespace carls::simd
#endif
