// Loops over arrays of any length. It is compiled once per instruction set, so
// it has no guard, and a file includes only one of the -inl.h headers.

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
inline constexpr size_t kLanes = hn::MaxLanes(kFloat);

template <size_t kValue>
using Constant = std::integral_constant<size_t, kValue>;

HWY_INLINE Floats Splat(float value) { return hn::Set(kFloat, value); }

// Access to a whole vector of an array, with as many lanes as Floats has.
struct Whole {
  template <class T>
  HWY_INLINE auto Load(const T* from) const {
    return hn::LoadU(hn::Rebind<T, FloatTag>(), from);
  }
  HWY_INLINE Floats LoadOr(float, const float* from) const {
    return Load(from);
  }
  template <class Vector, class T>
  HWY_INLINE void Store(Vector values, T* to) const {
    hn::StoreU(values, hn::DFromV<Vector>(), to);
  }
};

// Access to the last `count` values of an array. Other lanes load as zero.
struct Tail {
  template <class T>
  HWY_INLINE auto Load(const T* from) const {
    return hn::LoadN(hn::Rebind<T, FloatTag>(), from, count);
  }
  HWY_INLINE Floats LoadOr(float other, const float* from) const {
    return hn::LoadNOr(Splat(other), kFloat, from, count);
  }
  template <class Vector, class T>
  HWY_INLINE void Store(Vector values, T* to) const {
    hn::StoreN(values, hn::DFromV<Vector>(), to, count);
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
