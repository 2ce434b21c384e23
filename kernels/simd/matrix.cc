#include "kernels/simd/matrix.h"

#include <algorithm>

#include "kernels/simd/prefetch.h"
#include "kernels/simd/targets.h"

#define HWY_TARGET_INCLUDE "kernels/simd/matrix.cc"
#include "hwy/foreach_target.h"
#include "kernels/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace carls::simd::HWY_NAMESPACE {

// A tile has as many sums as leave registers for the operands.
constexpr size_t kWidthVectors = kLanes == 16 ? 4 : 2;
constexpr size_t kWidth = kWidthVectors * kLanes;
constexpr size_t kTileRows = 6;
// Keeps a piece of a panel in the first-level cache.
constexpr size_t kDepthBlock = kLanes == 16 ? 128 : 256;
static_assert(kRowTile % kTileRows == 0);

size_t PanelWidth() { return kWidth; }

void PackRows(const float* from, size_t begin, size_t end, Panels to) {
  for (size_t k = begin; k < end; ++k) {
    const float* row = from + k * to.columns;
    for (size_t column = 0; column < to.columns; column += kWidth) {
      float* out = to.data + column * to.depth + k * kWidth;
      if (column + kWidth <= to.columns) {
        std::copy_n(row + column, kWidth, out);
      } else {
        std::fill(std::copy(row + column, row + to.columns, out), out + kWidth,
                  0.0f);
      }
    }
  }
}

void PackColumns(const float* from, size_t begin, size_t end, Panels to) {
  for (size_t first = begin; first < end; first += kWidth) {
    float* panel = to.data + first * to.depth;
    const size_t count = std::min(kWidth, end - first);
    if (count < kWidth) std::fill_n(panel, kWidth * to.depth, 0.0f);
    size_t c = 0;
    const Ints steps = hn::Mul(hn::Iota(kInt, 0), hn::Set(kInt, to.depth));
    for (; c + kLanes <= count; c += kLanes) {
      const float* rows = from + (first + c) * to.depth;
      for (size_t k = 0; k < to.depth; ++k)
        Whole{}.Store(hn::GatherIndex(kFloat, rows + k, steps),
                      panel + k * kWidth + c);
    }
    for (; c < count; ++c) {
      const float* row = from + (first + c) * to.depth;
      for (size_t k = 0; k < to.depth; ++k) panel[k * kWidth + c] = row[k];
    }
  }
}

// One panel's share of a product, over one block of the depth.
struct Strip {
  Strided left;
  const float* panel;
  size_t depth;
  Product out;
};

// `last` is the access to each row's last vector.
template <size_t kRows, size_t kVectors, bool kTransposed, class Last>
HWY_INLINE void MultiplyTile(const Strip& strip, size_t row, Last last) {
  float* const out = strip.out.data + row * strip.out.step;
  const size_t out_step = strip.out.step;
  Floats sums[kRows][kVectors];
  CARLS_UNROLL for (size_t r = 0; r < kRows; ++r) {
    CARLS_UNROLL for (size_t v = 0; v < kVectors; ++v) {
      const float* at = out + r * out_step + v * kLanes;
      if (!strip.out.adds) PrefetchLine(at);
      sums[r][v] = !strip.out.adds    ? Splat(0)
                   : v + 1 < kVectors ? Whole{}.Load(at)
                                      : last.Load(at);
    }
  }
  const size_t row_step = kTransposed ? 1 : strip.left.row_step;
  const size_t depth_step = kTransposed ? strip.left.depth_step : 1;
  const size_t next_block = kDepthBlock * depth_step * sizeof(float);
  const float* left = strip.left.data + row * row_step;
  const float* const end = strip.panel + strip.depth * kWidth;
  _Pragma("GCC unroll 4") for (const float* panel = strip.panel; panel != end;
                               panel += kWidth, left += depth_step) {
    // The hardware does not follow so long a stride.
    if (kTransposed)
      PrefetchLine(reinterpret_cast<uintptr_t>(left) + next_block);
    Floats right[kVectors];
    CARLS_UNROLL for (size_t v = 0; v < kVectors; ++v) {
      right[v] = Whole{}.Load(panel + v * kLanes);
    }
    CARLS_UNROLL for (size_t r = 0; r < kRows; ++r) {
      const Floats factor = Splat(left[r * row_step]);
      CARLS_UNROLL for (size_t v = 0; v < kVectors; ++v) {
        sums[r][v] = hn::MulAdd(factor, right[v], sums[r][v]);
      }
    }
  }
  CARLS_UNROLL for (size_t r = 0; r < kRows; ++r) {
    float* at = out + r * out_step;
    CARLS_UNROLL for (size_t v = 0; v + 1 < kVectors; ++v) {
      Whole{}.Store(sums[r][v], at + v * kLanes);
    }
    last.Store(sums[r][kVectors - 1], at + (kVectors - 1) * kLanes);
  }
}

template <size_t kVectors, bool kTransposed, class Last>
HWY_NOINLINE void MultiplyStrip(const Strip& strip, Last last) {
  size_t row = 0;
  const auto tiles = [&](auto rows) CARLS_INLINE_LAMBDA {
    for (; row + rows <= strip.left.rows; row += rows)
      MultiplyTile<rows, kVectors, kTransposed>(strip, row, last);
  };
  // A narrow strip needs more rows to keep the multipliers busy.
  if constexpr (kVectors == 1) tiles(Constant<2 * kTileRows>());
  tiles(Constant<kTileRows>());
  tiles(Constant<1>());
}

// Uses no more vectors than `columns` need.
template <size_t kVectors, bool kTransposed>
HWY_INLINE void MultiplyColumns(const Strip& strip, size_t columns) {
  constexpr size_t kBeforeLast = (kVectors - 1) * kLanes;
  if constexpr (kVectors > 1) {
    if (columns <= kBeforeLast)
      return MultiplyColumns<kVectors - 1, kTransposed>(strip, columns);
  }
  if (columns - kBeforeLast == kLanes)
    return MultiplyStrip<kVectors, kTransposed>(strip, Whole{});
  MultiplyStrip<kVectors, kTransposed>(strip, Tail{columns - kBeforeLast});
}

void Multiply(Strided left, Panels right, Product out) {
  size_t k = 0;
  do {  // Once even without depth, to write the zeros.
    Strip strip = {left, nullptr, std::min(kDepthBlock, right.depth - k), out};
    strip.left.data += k * left.depth_step;
    strip.out.adds |= k > 0;
    for (size_t column = 0; column < right.columns; column += kWidth) {
      strip.panel = right.data + column * right.depth + k * kWidth;
      strip.out.data = out.data + column;
      const size_t columns = std::min(kWidth, right.columns - column);
      if (left.depth_step == 1) {
        MultiplyColumns<kWidthVectors, false>(strip, columns);
      } else {
        MultiplyColumns<kWidthVectors, true>(strip, columns);
      }
    }
    k += kDepthBlock;
  } while (k < right.depth);
}

}  // namespace carls::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace carls::simd {

CARLS_DISPATCH(PanelWidth);
CARLS_DISPATCH(PackRows);
CARLS_DISPATCH(PackColumns);
CARLS_DISPATCH(Multiply);

}  // namespace carls::simd
#endif
