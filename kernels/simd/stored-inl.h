// Loads and stores of rows in each ValueType. Compiled once per instruction
// set.
#if defined(CARLS_KERNELS_SIMD_STORED_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef CARLS_KERNELS_SIMD_STORED_INL_H_
#undef CARLS_KERNELS_SIMD_STORED_INL_H_
#else
#define CARLS_KERNELS_SIMD_STORED_INL_H_
#endif

#include <cstdint>

#include "kernels/simd/lanes-inl.h"
#include "kernels/simd/value_type.h"

HWY_BEFORE_NAMESPACE();
namespace carls::simd::HWY_NAMESPACE {

inline constexpr hn::RebindToUnsigned<FloatTag> kUint;
using Uints = hn::Vec<decltype(kUint)>;

HWY_INLINE Uints SplatBits(uint32_t bits) { return hn::Set(kUint, bits); }
HWY_INLINE Uints BitsOf(Floats values) { return hn::BitCast(kUint, values); }

// Each type has Load; Store, which rounds to the nearest; and StoreWithNoise,
// which rounds away from zero with the probability that keeps the mean, given
// uniform random bits.
struct Float32 {
  using Element = float;

  template <class Access>
  static HWY_INLINE Floats Load(Access access, const void* row, size_t i) {
    return access.Load(static_cast<const float*>(row) + i);
  }
  template <class Access>
  static HWY_INLINE void Store(Access access, Floats values, void* row,
                               size_t i) {
    access.Store(values, static_cast<float*>(row) + i);
  }
  template <class Access>
  static HWY_INLINE void StoreWithNoise(Access access, Floats values, Uints,
                                        void* row, size_t i) {
    Store(access, values, row, i);
  }
};

struct Float16 {
  using Element = uint16_t;
  static constexpr hn::Rebind<hwy::float16_t, FloatTag> kOwn{};

  template <class Access>
  static HWY_INLINE Floats Load(Access access, const void* row, size_t i) {
    return hn::PromoteTo(
        kFloat,
        hn::BitCast(kOwn, access.Load(static_cast<const Element*>(row) + i)));
  }
  template <class Access>
  static HWY_INLINE void Store(Access access, Floats values, void* row,
                               size_t i) {
    access.Store(hn::BitCast(kShort, hn::DemoteTo(kOwn, values)),
                 static_cast<Element*>(row) + i);
  }
  template <class Access>
  static HWY_INLINE void StoreWithNoise(Access access, Floats values,
                                        Uints noise, void* row, size_t i) {
    // Denormals are spaced as the lowest normal values are, so they are rounded
    // among those.
    constexpr float kLeastNormal = 0x1p-14f;
    const Floats size = hn::Abs(values);
    const Floats lift = hn::IfThenElseZero(hn::Lt(size, Splat(kLeastNormal)),
                                           Splat(kLeastNormal));
    const Uints cut = hn::AndNot(
        SplatBits(0x1fff),
        hn::Add(BitsOf(hn::Add(size, lift)), hn::ShiftRight<19>(noise)));
    Store(access,
          hn::CopySignToAbs(hn::Sub(hn::BitCast(kFloat, cut), lift), values),
          row, i);
  }
};

// The upper half of a float32.
struct Bfloat16 {
  using Element = uint16_t;

  template <class Access>
  static HWY_INLINE Floats Load(Access access, const void* row, size_t i) {
    return hn::BitCast(
        kFloat, hn::ShiftLeft<16>(hn::PromoteTo(
                    kUint, access.Load(static_cast<const Element*>(row) + i))));
  }
  template <class Access>
  static HWY_INLINE void Store(Access access, Floats values, void* row,
                               size_t i) {
    const Uints odd = hn::And(BitsOf(values), SplatBits(1 << 16));
    StoreWithNoise(access, values, hn::Add(SplatBits(0x7fff0000), odd), row, i);
  }
  template <class Access>
  static HWY_INLINE void StoreWithNoise(Access access, Floats values,
                                        Uints noise, void* row, size_t i) {
    const Uints sum = hn::Add(BitsOf(values), hn::ShiftRight<16>(noise));
    access.Store(hn::TruncateTo(kShort, hn::ShiftRight<16>(sum)),
                 static_cast<Element*>(row) + i);
  }
};

// Calls body with one of the three.
template <class Body>
HWY_INLINE auto WithStored(ValueType type, const Body& body) {
  if (type == ValueType::kFloat16) return body(Float16());
  if (type == ValueType::kBfloat16) return body(Bfloat16());
  return body(Float32());
}

// Calls use(offset, access, sum) for each vector of the weighted sum of `rows`,
// which is added to `start` unless that is null.
template <class Stored, class Row, class Use>
HWY_INLINE void ForWeightedSum(const Row* rows, const float* weights,
                               size_t count, size_t dim, const float* start,
                               const Use& use) {
  const auto sum = [&](size_t first, auto access,
                       auto wide) CARLS_INLINE_LAMBDA {
    constexpr size_t kWide = decltype(wide)::value;
    Floats sums[kWide];
    CARLS_UNROLL for (size_t v = 0; v < kWide; ++v) {
      sums[v] = start ? access.Load(start + first + v * kLanes) : Splat(0);
    }
    for (size_t r = 0; r < count; ++r) {
      const Floats weight = Splat(weights[r]);
      CARLS_UNROLL for (size_t v = 0; v < kWide; ++v) {
        sums[v] = hn::MulAdd(
            weight, Stored::Load(access, rows[r], first + v * kLanes), sums[v]);
      }
    }
    CARLS_UNROLL for (size_t v = 0; v < kWide; ++v) {
      use(first + v * kLanes, access, sums[v]);
    }
  };
  size_t i = 0;
  for (; i + 4 * kLanes <= dim; i += 4 * kLanes) sum(i, Whole{}, Constant<4>());
  ForVectors(i, dim, [&](size_t at, auto access) CARLS_INLINE_LAMBDA {
    sum(at, access, Constant<1>());
  });
}

}  // namespace carls::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
