// Loops over float arrays of any length. Compiled once per instruction set.
#if defined(CARLS_KERNELS_SIMD_LANES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef CARLS_KERNELS_SIMD_LANES_INL_H_
#undef CARLS_KERNELS_SIMD_LANES_INL_H_
#else
#define CARLS_KERNELS_SIMD_LANES_INL_H_
#endif

#include <cstdint>
#include <type_traits>

#include "hwy/highway.h"

#define CARLS_INLINE_LAMBDA __attribute__((always_inline)) HWY_ATTR
#define CARLS_UNROLL _Pragma("GCC unroll 16")

HWY_BEFORE_NAMESPACE();
namespace carls::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using IntTag = hn::RebindToSigned<FloatTag>;
using Floats = hn::Vec<FloatTag>;
using Ints = hn::Vec<IntTag>;
inline constexpr FloatTag kFloat;
inline constexpr IntTag kInt;
inline constexpr hn::Rebind<uint16_t, FloatTag> kShort;
using Shorts = hn::Vec<decltype(kShort)>;
inline constexpr size_t kLanes = hn::MaxLanes(kFloat);

template <size_t kValue>
using Constant = std::integral_constant<size_t, kValue>;

HWY_INLINE Floats Splat(float value) { return hn::Set(kFloat, value); }

// Access to a whole vector of an array.
struct Whole {
  HWY_INLINE Floats Load(const float* from) const {
    return hn::LoadU(kFloat, from);
  }
  HWY_INLINE Floats LoadOr(float, const float* from) const {
    return Load(from);
  }
  HWY_INLINE void Store(Floats value, float* to) const {
    hn::StoreU(value, kFloat, to);
  }
  HWY_INLINE Shorts Load(const uint16_t* from) const {
    return hn::LoadU(kShort, from);
  }
  HWY_INLINE void Store(Shorts value, uint16_t* to) const {
    hn::StoreU(value, kShort, to);
  }
};

// Access to the last `count` values of an array. Other lanes load as zero.
struct Tail {
  HWY_INLINE Floats Load(const float* from) const {
    return hn::LoadN(kFloat, from, count);
  }
  HWY_INLINE Floats LoadOr(float other, const float* from) const {
    return hn::LoadNOr(Splat(other), kFloat, from, count);
  }
  HWY_INLINE void Store(Floats value, float* to) const {
    hn::StoreN(value, kFloat, to, count);
  }
  HWY_INLINE Shorts Load(const uint16_t* from) const {
    return hn::LoadN(kShort, from, count);
  }
  HWY_INLINE void Store(Shorts value, uint16_t* to) const {
    hn::StoreN(value, kShort, to, count);
  }
  size_t count;
};

// Calls body(offset, access) for each vector of [begin, end).
template <class Body>
HWY_INLINE void ForVectors(size_t begin, size_t end, const Body& body) {
  size_t i = begin;
  for (; i + kLanes <= end; i += kLanes) body(i, Whole{});
  if (i < end) body(i, Tail{end - i});
}

}  // namespace carls::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
