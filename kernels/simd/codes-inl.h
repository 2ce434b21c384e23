// What the writer and the reader of codes agree on, for one instruction set.

#include "kernels/simd/lanes-inl.h"

namespace carls::simd::HWY_NAMESPACE {

// Without a four-byte dot product in hardware, the fastest way is to add pairs
// of products in 16-bit lanes. Each such lane sums half the codes of a segment.
// Its partial sums may wrap; the total fits, because those halves of the row
// and of the query have norms of at most 243 and 134.9 after rounding.
#undef CARLS_NARROW_SUMS
#if HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3_DL
#define CARLS_NARROW_SUMS
constexpr bool kNarrow = true;
#else
constexpr bool kNarrow = false;
#endif
constexpr size_t kSegmentGroups = kNarrow ? 16 : 1 << 16;

// A step of the coarse codes is worth so many of the whole ones.
constexpr int kCoarseStep = 16;
constexpr uint32_t kLowHalves = 0x0f0f0f0f;

}  // namespace carls::simd::HWY_NAMESPACE
