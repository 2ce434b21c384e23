#include "kernels/simd/candidates.h"

#include "kernels/simd/targets.h"

#define HWY_TARGET_INCLUDE "kernels/simd/candidates.cc"
#include "hwy/foreach_target.h"
#include "kernels/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace carls::simd::HWY_NAMESPACE {

// Appends the chosen lanes to `to`, which is no further on than their source.
template <class Tag, class Mask>
HWY_INLINE size_t Append(Tag tag, hn::Vec<Tag> values, Mask chosen,
                         hn::TFromD<Tag>* to) {
  const auto mask = hn::RebindMask(tag, chosen);
  hn::StoreU(hn::Compress(values, mask), tag, to);
  return hn::CountTrue(tag, mask);
}

size_t ListFrom(const Candidates& candidates, float least, int32_t* rows) {
  const auto [from, bounds, total] = candidates;
  size_t count = 0, i = 0;
  for (; i + kLanes <= total; i += kLanes) {
    count +=
        Append(kInt, hn::LoadU(kInt, from + i),
               hn::Ge(Whole{}.Load(bounds + i), Splat(least)), rows + count);
  }
  for (; i < total; count += bounds[i++] >= least) rows[count] = from[i];
  return count;
}

void KeepBetween(Candidates& candidates, float low, float high) {
  const auto [rows, bounds, total] = candidates;
  size_t count = 0, i = 0;
  for (; i + kLanes <= total; i += kLanes) {
    const Floats own = Whole{}.Load(bounds + i);
    const auto kept =
        hn::And(hn::Ge(own, Splat(low)), hn::Lt(own, Splat(high)));
    Append(kFloat, own, kept, bounds + count);
    count += Append(kInt, hn::LoadU(kInt, rows + i), kept, rows + count);
  }
  for (; i < total; ++i) {
    const float bound = bounds[count] = bounds[i];
    rows[count] = rows[i];
    count += (bound >= low) & (bound < high);
  }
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
