// Arithmetic on rows of floats. Like everything in this folder, it takes any
// length and alignment, and its rounding depends on the instruction set alone.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "kernels/simd/value_type.h"

namespace carls::simd {

// out[r] = x · rows[r] for r < count. Equal rows get equal results wherever
// they stand. Prefetches ahead, among the first `known` >= count rows.
void Dots(const float* x, const float* const* rows, size_t count, size_t known,
          size_t dim, float* out);

// As Dots, and squares[r] = rows[r] · rows[r].
void DotsAndSquares(const float* x, const float* const* rows, size_t count,
                    size_t known, size_t dim, float* out, float* squares);

// The same two, with the results that the rows would give as floats. `squares`
// may be null.
void StoredDots(const float* x, const StoredRows& rows, size_t count,
                size_t known, float* out, float* squares = nullptr);

// Exact.
void Widen(ValueType type, const void* from, size_t count, float* to);
// The same for many rows. One that `streams` writes past the caches if it can.
void WidenRows(const StoredRows& rows, size_t count, float* to, bool streams);
// Rounds to the nearest, and to the even one of two.
void Narrow(ValueType type, const float* from, size_t count, void* to);

// Makes the values what they would read as once they were stored.
inline void Round(ValueType type, float* values, size_t count) {
  constexpr size_t kAtOnce = 128;
  float stored[kAtOnce];
  for (size_t i = 0; type != ValueType::kFloat32 && i < count; i += kAtOnce) {
    Narrow(type, values + i, std::min(kAtOnce, count - i), stored);
    Widen(type, stored, std::min(kAtOnce, count - i), values + i);
  }
}

// The largest absolute value: finite only if every value is.
float MaxAbs(ValueType type, const void* values, size_t count);
inline float MaxAbs(const float* values, size_t count) {
  return MaxAbs(ValueType::kFloat32, values, count);
}

// In double precision, which no finite floats overflow. It is slow.
inline double WideDot(const float* a, const float* b, size_t dim) {
  double sum = 0;
  for (size_t i = 0; i < dim; ++i) sum += double{a[i]} * b[i];
  return sum;
}

// Whether float32 can square and sum a row of this norm or largest value.
inline bool IsModerate(float size) { return size > 1e-12f && size < 1e12f; }

// |row|, for any finite floats.
inline double Norm(const float* row, size_t dim) {
  float square;
  Dots(row, &row, 1, 1, dim, &square);
  const float norm = std::sqrt(square);
  if (IsModerate(norm)) return norm;
  return MaxAbs(row, dim) == 0 ? 0 : std::sqrt(WideDot(row, row, dim));
}

// 1 / |row|, given its square in float32. A row of zeros counts as having norm
// 1: its cosines are 0, and a gradient can still move it.
inline double InverseNorm(const float* row, size_t dim, float square) {
  if (const float norm = std::sqrt(square); IsModerate(norm)) return 1 / norm;
  const double wide = WideDot(row, row, dim);
  return wide == 0 ? 1 : 1 / std::sqrt(wide);
}

// out = Σ weights[r] · rows[r].
void WeightedSum(const float* const* rows, const float* weights, size_t count,
                 size_t dim, float* out);

// out += Σ weights[r] · rows[r], one row after the other.
void AddWeightedSum(const StoredRows& rows, const float* weights, size_t count,
                    float* out);

// A stretch of the rows of some bags, which lie one after the other.
struct BagStretch {
  StoredRows rows;
  const float* weights;  // Or null, for ones.
  // The stretch has `count` rows, from number `first` on. Bag b has the numbers
  // from starts[b] up to starts[b + 1], and the first bag reaches past `first`.
  size_t first, count;
  const int64_t* starts;
};

// Adds the stretch's weighted rows to their bags' sums, one after the other. It
// starts the sum of each bag that starts here, but leaves an empty one alone.
void SumBags(const BagStretch& bags, float* sums);

bool Contains(const int64_t* values, size_t count, int64_t wanted);

// to = factor · from. The two may be the same array.
void Scale(const float* from, float factor, size_t count, float* to);

// The same for `count` rows, which lie so many floats apart, each with a
// factor.
void ScaleRows(const float* from, size_t from_stride, const float* factors,
               size_t count, size_t dim, float* to, size_t to_stride);

// to += factor · from.
void AddScaled(const float* from, float factor, size_t count, float* to);

// The largest of values that are not NaN, or -infinity.
float Max(const float* values, size_t count);

// A value that at least `wanted` of `values` reach, and but for ties at most an
// eighth more. With fewer values, -infinity. None may be NaN.
float RoughCutoff(const float* values, size_t count, size_t wanted);

}  // namespace carls::simd
