// Loads and stores of rows in each ValueType. Compiled once per instruction
// set.

#include <cstdint>

#include "kernels/simd/lanes-inl.h"
#include "kernels/simd/value_type.h"

HWY_BEFORE_NAMESPACE();
namespace carls::simd::HWY_NAMESPACE {

inline constexpr hn::RebindToUnsigned<FloatTag> kUint;
inline constexpr hn::Rebind<uint16_t, FloatTag> kShort;
using Shorts = hn::Vec<decltype(kShort)>;
using Uints = hn::Vec<decltype(kUint)>;

HWY_INLINE Uints SplatBits(uint32_t bits) { return hn::Set(kUint, bits); }
HWY_INLINE Uints BitsOf(Floats values) { return hn::BitCast(kUint, values); }

// Each type has Widen, and two forms of Round. One rounds to the nearest. The
// other rounds away from zero with the probability that keeps the mean, given
// uniform random bits.
struct Float32 {
  using Element = float;

  static HWY_INLINE Floats Widen(Floats stored) { return stored; }
  static HWY_INLINE Floats Round(Floats values) { return values; }
  static HWY_INLINE Floats Round(Floats values, Uints) { return values; }
};

struct Float16 {
  using Element = uint16_t;
  static constexpr hn::Rebind<hwy::float16_t, FloatTag> kOwn{};

  static HWY_INLINE Floats Widen(Shorts stored) {
    return hn::PromoteTo(kFloat, hn::BitCast(kOwn, stored));
  }
  static HWY_INLINE Shorts Round(Floats values) {
    return hn::BitCast(kShort, hn::DemoteTo(kOwn, values));
  }
  static HWY_INLINE Shorts Round(Floats values, Uints noise) {
    // Denormals are spaced as the lowest normal values are, so they are rounded
    // among those.
    constexpr float kLeastNormal = 0x1p-14f;
    const Floats size = hn::Abs(values);
    const Floats lift = hn::IfThenElseZero(hn::Lt(size, Splat(kLeastNormal)),
                                           Splat(kLeastNormal));
    const Uints cut = hn::AndNot(
        SplatBits(0x1fff),
        hn::Add(BitsOf(hn::Add(size, lift)), hn::ShiftRight<19>(noise)));
    return Round(
        hn::CopySignToAbs(hn::Sub(hn::BitCast(kFloat, cut), lift), values));
  }
};

// The upper half of a float32.
struct Bfloat16 {
  using Element = uint16_t;

  static HWY_INLINE Floats Widen(Shorts stored) {
    return hn::BitCast(kFloat, hn::ShiftLeft<16>(hn::PromoteTo(kUint, stored)));
  }
  static HWY_INLINE Shorts Round(Floats values) {
    const Uints odd = hn::And(BitsOf(values), SplatBits(1 << 16));
    return Round(values, hn::Add(SplatBits(0x7fff0000), odd));
  }
  static HWY_INLINE Shorts Round(Floats values, Uints noise) {
    const Uints sum = hn::Add(BitsOf(values), hn::ShiftRight<16>(noise));
    return hn::TruncateTo(kShort, hn::ShiftRight<16>(sum));
  }
};

// A vector of a row's values, from column `i` on.
template <class Stored, class Access>
HWY_INLINE Floats Read(Access access, const void* row, size_t i) {
  return Stored::Widen(
      access.Load(static_cast<const typename Stored::Element*>(row) + i));
}

// Calls body with one of the three.
template <class Body>
HWY_INLINE auto WithStored(ValueType type, const Body& body) {
  if (type == ValueType::kFloat16) return body(Float16());
  if (type == ValueType::kBfloat16) return body(Bfloat16());
  return body(Float32());
}

// Calls use(offset, access, sum) for each vector of the weighted sum of `rows`.
template <class Stored, class Row, class Use>
HWY_INLINE void ForWeightedSum(const Row* rows, const float* weights,
                               size_t count, size_t dim, const Use& use) {
  const auto sum = [&](size_t first, auto access,
                       auto wide) CARLS_INLINE_LAMBDA {
    constexpr size_t kWide = decltype(wide)::value;
    Floats sums[kWide];
    CARLS_UNROLL for (size_t v = 0; v < kWide; ++v) sums[v] = Splat(0);
    for (size_t r = 0; r < count; ++r) {
      const Floats weight = Splat(weights[r]);
      CARLS_UNROLL for (size_t v = 0; v < kWide; ++v) {
        sums[v] = hn::MulAdd(
            weight, Read<Stored>(access, rows[r], first + v * kLanes), sums[v]);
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
