// Matrix products. The right-hand matrix is first packed into panels: strips of
// PanelWidth() columns, each stored row after row and filled up with zeros.
#pragma once

#include <cstddef>

namespace carls::simd {

// Multiply is fastest on a multiple of this many rows.
inline constexpr size_t kRowTile = 24;

extern size_t (*PanelWidth)();

// Element (row, k) is data[row * row_step + k * depth_step]. One of the two
// steps is 1.
struct Strided {
  const float* data;
  size_t rows;
  size_t row_step;
  size_t depth_step;
};

// A depth × columns matrix, packed.
struct Panels {
  float* data;
  size_t depth;
  size_t columns;

  size_t floats() const {
    const size_t width = PanelWidth();
    return (columns + width - 1) / width * width * depth;
  }
};

// Fills rows [begin, end) of `to` from the same rows of the row-major `from`.
extern void (*PackRows)(const float* from, size_t begin, size_t end, Panels to);

// Fills columns [begin, end) of `to` from those *rows* of the row-major `from`.
// `begin` starts a panel; `end` ends one, or the matrix.
extern void (*PackColumns)(const float* from, size_t begin, size_t end,
                           Panels to);

// Where a product goes, with `step` floats from one row to the next.
struct Product {
  float* data;
  size_t step;
  bool adds = false;  // To what is there.
};

// An element's rounding does not depend on how a caller divides the rows.
extern void (*Multiply)(Strided left, Panels right, Product out);

}  // namespace carls::simd
