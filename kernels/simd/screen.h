// Rules rows out of a search without scoring them exactly. Every bound here is
// rigorous: a row that is not reported scores below the query's threshold, in
// exact arithmetic and as Dots rounds it.
//
// Rows and queries are rounded to bytes, x = x' + e and q = q' + f. By
// Cauchy-Schwarz, q · x <= q' · x' + |q'| |e| + |f| |x|.
#ifndef CARLS_KERNELS_SIMD_SCREEN_H_
#define CARLS_KERNELS_SIMD_SCREEN_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/simd/candidates.h"
#include "kernels/simd/vectors.h"

namespace carls::simd {

// Coded rows are stored in blocks, interleaved so that each has a vector lane.
inline constexpr size_t kBlockRows = 16;

// They are screened in strips of blocks, which are read whole.
inline constexpr size_t kStripRows = 4 * kBlockRows;

// A block is three floats a row, then its codes in groups of four.
inline size_t CodeGroups(size_t dim) { return (dim + 3) / 4; }
inline size_t BlockBytes(size_t dim) {
  return kBlockRows * (3 * sizeof(float) + 4 * CodeGroups(dim));
}

// Covers float32's rounding of a dot product, relative to the two norms.
inline float RoundingSlack(size_t dim) { return (dim + 32) * 0x1p-23f; }

// Writes a finite row to one of a block's kBlockRows places. Codes serve only
// the instruction set that made them.
void EncodeRow(const float* row, size_t dim, size_t place, uint8_t* block);

struct CodedQuery {
  std::vector<int32_t> codes;  // Four signed bytes each.
  std::vector<int32_t> offsets;
  float scale;
  // In multiples of the scale.
  float norm;
  float error;
};

// The query's norm must be zero or between 0.5 and 1.
CodedQuery EncodeQuery(const float* query, size_t dim);

inline constexpr size_t kMostScreenRows = 4 * kStripRows;

struct Screen {
  size_t query_count;
  const float* thresholds;
  Candidates* const* candidates;
};

// Screens up to kMostScreenRows rows that start a strip, the first of which has
// the number `first_row`. With `cosine`, scores are divided by the row's norm.
void ScreenBlocks(const uint8_t* blocks, int32_t first_row, size_t row_count,
                  size_t dim, const CodedQuery* queries, bool cosine,
                  Screen screen);

// The same for products known in float32, row-major with a column per query.
// The bound is product · factors[i] + slacks[i], for rows[i].
void ScreenProducts(const float* products, const int32_t* rows,
                    size_t row_count, const float* factors, const float* slacks,
                    Screen screen);

}  // namespace carls::simd

#endif  // CARLS_KERNELS_SIMD_SCREEN_H_
